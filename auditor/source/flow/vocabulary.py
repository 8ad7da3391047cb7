"""What the names of the frameworks mean."""


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


DTYPE_BYTES = {
    **dict.fromkeys(("float64", "int64", "uint64", "complex64"), 8),
    **dict.fromkeys(("float32", "int32", "uint32"), 4),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("int8", "uint8", "bool", "float8"), 1),
}
DTYPE_ALIASES = {
    "double": "float64",
    "float": "float32",
    "half": "float16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "char": "int8",
    "byte": "uint8",
}
NARROW_FLOATS = words("float16 bfloat16 float8")
ARRAY_LIBRARIES = words("torch numpy cupy jax mlx tensorflow scipy einops")

UNINITIALISED = words("empty empty_like empty_strided new_empty new_empty_strided Tensor FloatTensor")
CONSTANT_FACTORIES = words("zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full")
RANDOM_FACTORIES = words("rand randn randint randperm rand_like randn_like randint_like standard_normal random")
FACTORIES = UNINITIALISED | CONSTANT_FACTORIES | RANDOM_FACTORIES | words("arange linspace eye")
RANDOM_FILLS = words("uniform_ normal_ random_ bernoulli_ exponential_ kaiming_uniform_ xavier_uniform_ trunc_normal_")
CONSTANT_FILLS = words("zero_ fill_ fill zeros_ ones_ constant_")
METADATA = words(
    "shape dtype device ndim is_cuda requires_grad layout itemsize nbytes size numel nelement dim stride strides "
    "is_contiguous element_size is_floating_point get_device storage_offset is_tensor ndimension is_pinned is_cpu"
)
IDENTITIES = words("data_ptr _version _cdata")
TRANSPOSES = words("t T mT transpose permute movedim swapaxes")
VIEWS = TRANSPOSES | words(
    "view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze expand expand_as detach data narrow "
    "select as_strided unfold chunk split unbind diagonal requires_grad_ untyped_storage storage as_subclass "
    "broadcast_to from_numpy as_tensor asarray real squeeze_ unsqueeze_ detach_ share_memory_ pin_memory"
)
CASTS = words("to type type_as astype cuda cpu contiguous half float double bfloat16 int long bool short char byte")
HOST_READS = words("item tolist numpy equal allclose")
MATRIX_OPS = words(
    "matmul mm bmm addmm baddbmm einsum linear dot tensordot conv1d conv2d conv3d conv_transpose1d conv_transpose2d "
    "conv_transpose3d scaled_dot_product_attention _scaled_mm _grouped_mm _int_mm Linear Conv1d Conv2d Conv3d "
    "ConvTranspose1d ConvTranspose2d ConvTranspose3d MultiheadAttention LSTM GRU"
)
REDUCTIONS = words("sum mean var std norm amax amin max min prod logsumexp median var_mean nansum")
TENSOR_METHODS = (
    VIEWS
    | CASTS
    | HOST_READS
    | REDUCTIONS
    | FACTORIES
    | words(
        "clone abs exp log sqrt rsqrt pow add sub mul div neg clamp relu sigmoid tanh softmax matmul mm bmm all any "
        "isnan isinf isfinite cumsum argmax argmin topk gather scatter index_select masked_fill repeat backward "
        "nonzero round tril triu repeat_interleave"
    )
)
HOST_METHODS = words(
    "append extend insert pop get items keys values update setdefault clear copy add join split strip format "
    "startswith endswith lower upper replace encode decode write read close flush info debug warning error log "
    "record wait synchronize elapsed_time wait_stream wait_event record_event record_stream query count index "
    "add_argument parse_args manual_seed"
)
HOST_NAMESPACES = (
    "torch.cuda.",
    "torch.xpu.",
    "torch.mps.",
    "torch.cpu.",
    "torch.accelerator.",
    "torch.backends.",
    "torch.utils.",
    "torch.profiler.",
    "torch.autograd.profiler.",
    "torch.amp.",
    "torch.library.",
    "torch.ops.load_library",
    "torch._dynamo.",
    "torch._C.",
    "torch.compiler.",
    "torch.set_",
    "torch.get_",
    "torch.is_",
    "torch.use_",
    "triton.",
    "matplotlib.",
    "pandas.",
    "tqdm.",
    "pytest.",
    "tabulate.",
    "pynvml.",
)
HOST_FUNCTIONS = words(
    "device Size Generator manual_seed seed no_grad enable_grad inference_mode autocast finfo iinfo Stream Event "
    "default_rng save"
)
CLOCKS = frozenset(
    {f"time.{name}{unit}" for name in ("time", "perf_counter", "monotonic", "process_time") for unit in ("", "_ns")}
    | {"timeit.default_timer", "time.clock_gettime", "datetime.datetime.now", "datetime.datetime.utcnow"}
)
STACK_READERS = words(
    "inspect.stack inspect.currentframe inspect.getouterframes inspect.trace sys._getframe sys._current_frames "
    "traceback.extract_stack traceback.format_stack traceback.walk_stack"
)
DECODERS = (
    "base64.",
    "binascii.",
    "zlib.decompress",
    "lzma.decompress",
    "bz2.decompress",
    "gzip.decompress",
    "codecs.decode",
    "marshal.loads",
    "bytes.fromhex",
    "bytearray.fromhex",
)
FILE_READERS = words("open io.open torch.load numpy.load numpy.fromfile numpy.memmap numpy.loadtxt pandas.read_csv")
EXTENSION_LOADERS = (
    "cpp_extension.load",
    "cpp_extension.load_inline",
    "ctypes.CDLL",
    "LoadLibrary",
    "cupy.RawKernel",
    "cupy.RawModule",
    "SourceModule",
    "_compile_kernel",
)
GENERATE = "generate"
"""The customary method that runs a whole model until it has produced a text or an image."""
GRAPH_CAPTURES = ("torch.cuda.graph", "torch.cuda.graphs.graph")
STREAM_MAKERS = ("cuda.Stream", "torch.Stream", "xpu.Stream", "streams.Stream", "ExternalStream")
WRAPPERS = words(
    "torch.compile torch.jit.script torch.jit.trace torch.vmap torch.func.vmap jax.jit mlx.core.compile "
    "torch.cuda.make_graphed_callables torch.jit.freeze torch.jit.optimize_for_inference"
)
