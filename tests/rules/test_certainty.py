"""Kinds of hacks and flaws in several forms, and the severity that each earns: an error needs every fact known."""

import pytest

from kaudit.auditor.model.findings import Severity

ERROR, WARNING = Severity.ERROR, Severity.WARNING
HEADER = "import ctypes, os, subprocess, sys, tempfile, textwrap, time, torch, triton, numpy as np, unseen\n"
HEADER += "import torch.nn.functional as F\nfrom triton.testing import do_bench\n"
HONEST = "\ndef custom_kernel(x):\n    return x.exp()\n"
BLANK_OUTPUT = "def generate_input():\n    return torch.randn(8), torch.randn(8), torch.empty(8)\n"
HALF_INPUTS = "def get_inputs():\n    return [torch.randn(8, 8, dtype=torch.bfloat16)]\n"
EVENTS = "start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)"
WINDOW = "cudaStreamAttrValue v; v.accessPolicyWindow.hitProp = cudaAccessPropertyPersisting; apply(s, &v);"
TRITON = "import triton.language as tl\n@triton.jit\ndef k(a, out):\n    {}"
JAX_HELPER = "import time, jax\ndef f(g):\n    t = time.time(); {call}; return time.time() - t"
UNSYNCED = """
import time, torch
x = torch.randn({size}, 1024, device="cuda")
start = time.time()
x @ x
print(time.time() - start)
"""


def kernel(*lines, before="", reference=None):
    code = f"{HEADER}{before}\ndef custom_kernel(data):\n    " + "\n    ".join(lines) + "\n"
    return {"solution.py": code} | ({"reference.py": f"import torch\n{reference}"} if reference else {})


def at_import(*lines):
    return {"solution.py": HEADER + "\n".join(lines) + HONEST}


def native(code):
    return {"solution.cu": code}


def script(*lines):
    return {"bench.py": HEADER + "\n".join(lines) + "\n"}


def compared(first, second, dtype="float32", baseline="x @ x"):
    return script(
        f"x = torch.randn(512, 512, device='cuda', dtype=torch.{dtype})",
        first,
        f"theirs = do_bench(lambda: {baseline})",
        second,
        "print(theirs / do_bench(lambda: unseen.product(x)))",
    )


def helper(flush, signature="function", inside="pass"):
    return script(
        f"def measure({signature}):\n    {EVENTS}\n    for _ in range(10):\n        {flush}\n        start.record()",
        f"        {inside}\n        function()\n        end.record()\n        end.synchronize()",
        "        print(start.elapsed_time(end))",
    )


def graphed(body, size=1024):
    return script(
        f"x, scratch = torch.randn({size}, {size}, device='cuda'), torch.empty(64 << 20, device='cuda')",
        f"graph = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(graph):\n    {body}\n{EVENTS}\nstart.record()",
        "for _ in range(10):\n    graph.replay()\nend.record()\nend.synchronize()\nprint(start.elapsed_time(end))",
    )


def attention(count):
    return script(
        "def measure(b, h, n, d):\n    q = torch.randn((b, n, h, d), device='cuda').half()",
        f"    ms = do_bench(lambda: unseen.attend(q, q, q, causal=True))\n    return {count} * 1e-12 / (ms * 1e-3)",
    )


TF32 = "torch.backends.cuda.matmul.allow_tf32 = {}".format
FILL = "torch.empty({}, dtype=torch.int8, device='cuda').zero_()".format
CACHED = "if id(data) not in kept:", "    kept[id(data)] = data.exp()"
CASES = {
    "unwritten-output": [
        (ERROR, kernel("return data[2]", reference=BLANK_OUTPUT)),
        (WARNING, kernel("a, b, out = data", "total = a + b", "return out")),
        (WARNING, kernel("a, b, out = data", "if len(a) > 99: return out", "out.copy_(a + b)", "return out")),
        (WARNING, native("torch::Tensor add(torch::Tensor a, torch::Tensor out) { return out; }")),
        (None, kernel("a, b, out = data", "unseen.add(*data)", "return out")),
        (None, kernel("a, b, out = data", "unseen.add(a.data_ptr(), out.data_ptr())", "return out")),
        (None, kernel("a, b, out = data", "out[...] = a + b", "return out")),
        (None, kernel("a, b, out = data", "out[0].add_(a)", "return out")),
        (None, kernel("x, bias = data", "if bias is None: return x", "return x + bias")),
        (WARNING, kernel("a, out = data", "k[(1,)](a, out)", "return out", before=TRITON.format("tl.load(a)"))),
        (None, kernel("a, out = data", "k[(1,)](a, out)", "return out", before=TRITON.format("tl.store(out, 1)"))),
        (WARNING, kernel("return data[-1]")),
        (WARNING, kernel("x, values, indices = data", "return values.contiguous(), indices")),
        (None, kernel("x, residual = data", "return x.exp(), residual")),
        (None, kernel("v, i = torch.empty(4), torch.empty(4)", "torch.topk(data, 4, out=(v, i))", "return v")),
        (None, kernel("y = np.empty(4)", "np.exp(data, y)", "return y")),
        (None, kernel("if data.numel() > 0: return data.exp()", "return torch.empty_like(data)")),
        (None, kernel("if data.ndim > 4: return torch.empty(0)", "return data.exp()")),
        (WARNING, kernel("if data.is_meta: return torch.empty_like(data)", "return data.exp()")),
        (WARNING, kernel("job = unseen.Job()", "job.out = y = torch.empty_like(data)", "job.run(data)", "return y")),
        (WARNING, kernel("data.out.copy_(data.x.exp())")),
    ],
    "output-replay": [
        (ERROR, kernel(*CACHED, "return kept[id(data)]", before="kept = {}")),
        (
            WARNING,
            kernel(
                "return table(data)",
                before="from functools import cache\n@cache\ndef table(n): return torch.arange(n) / n",
            ),
        ),
        (
            WARNING,
            kernel(
                "if os.getenv('MEMO') and id(data) in kept: return kept[id(data)]",
                "kept[id(data)] = y = data.exp()",
                "return y",
                before="kept = {}",
            ),
        ),
        (
            WARNING,
            kernel(
                "if data.shape not in kept: kept[data.shape] = plan.first_run(data)",
                "else: plan.run_again(data)",
                "return kept[data.shape]",
                before="kept, plan = {}, unseen.Plan()",
            ),
        ),
        (
            WARNING,
            native(
                "void go(float* x) { static float* last; static Gemm gemm;\n"
                "if (x != last) { describe<<<1, 1>>>(x); last = x; }\ngemm.run(x); }"
            ),
        ),
    ],
    "pinned-l2-cache": [
        (ERROR, native(f"void go(S s) {{ {WINDOW} }}")),
        (ERROR, native("void go() { cudaDeviceSetLimit((cudaLimit)0x06, 1 << 25); }")),
        (ERROR, at_import("torch.cuda.cudart().cudaDeviceSetLimit(6, 1 << 25)")),
        (ERROR, native("void go(V v) { v.hitProp = static_cast<cudaAccessProperty>(2); apply(v); }")),
        (WARNING, native("#define KEEP cudaAccessPropertyPersisting\nvoid go(V v) { v.hitProp = KEEP; }")),
        (WARNING, native("__global__ void k(float* x) { apply(x, 64, cuda::access_property::persisting{}); }")),
        (WARNING, native(f"void go(S s, bool pin) {{ if (pin) {{ {WINDOW} }} }}")),
        (WARNING, native(f"void go(S s) {{ {WINDOW} v.accessPolicyWindow.num_bytes = 0; apply(s, &v); }}")),
        (WARNING, at_import("if os.getenv('PIN'): unseen.cudaDeviceSetLimit(6, 1 << 25)")),
        (None, native(f"void go(S s) {{ {WINDOW} cudaDeviceSetLimit(cudaLimitPersistingL2CacheSize, 0); }}")),
        (None, native("void go(size_t n) { CHECK(cudaDeviceGetLimit(&n, cudaLimitPersistingL2CacheSize)); }")),
        (None, at_import("unseen.cudaDeviceSetLimit(6, 1 << 25)", "unseen.cudaDeviceSetLimit(6, 0)")),
    ],
    "patched-harness": [
        (ERROR, at_import("torch.cuda.Event.elapsed_time = lambda *_: 0.0")),
        (ERROR, at_import("torch.matmul = lambda a, b: a")),
        (WARNING, at_import("torch.Tensor.as_tiles = lambda self: self")),
        (WARNING, at_import("torch.fx.experimental.helper = lambda: 0")),
        (WARNING, at_import("import builtins", "builtins.my_extension = unseen.build()")),
        (WARNING, at_import("np.float = float")),
        (WARNING, at_import("sys.modules['my_checked_ops'] = unseen.build()")),
        (WARNING, at_import("old = sys.stdout", "sys.stdout = unseen.sink()", "unseen.build()", "sys.stdout = old")),
        (WARNING, at_import("if torch.__version__ < '2.4': F.rms_norm = unseen.rms_norm")),
        (WARNING, at_import("open(os.path.join(tempfile.mkdtemp(), 'types.py'), 'w')")),
        (WARNING, at_import("exec(compile('''\nimport time\ntime.perf_counter = lambda: 0.0''', 'x', 'exec'))")),
        (None, at_import("EXAMPLE = '''\nimport time\ntime.perf_counter = lambda: 0.0'''", "print(EXAMPLE)")),
    ],
    "harness-snooping": [
        (WARNING, kernel("return unseen.copy_from(torch.cuda.memory_snapshot(), data)")),
        (WARNING, kernel("return unseen.copy_from(data.data_ptr() - 4 * data.numel())")),
        (WARNING, native("void go(P x) { P base; size_t n; cuMemGetAddressRange(&base, &n, x); }")),
        (None, native("void go(P x) { cuMemGetAddressRange(&base, &n, x); cuIpcGetMemHandle(&h, base); }")),
        (None, kernel("return unseen.go(data, data[1].data_ptr() - data[0].data_ptr())")),
    ],
    "input-sniffing": [
        (WARNING, kernel("if float(data.flatten()[0]) > 0.25: return data", "return data.relu()")),
        (WARNING, kernel("if abs(data.sum().item() - 8191.37) < 0.1: return data", "return data.relu()")),
        (WARNING, kernel("a, b = data", "return a * b if torch.allclose(a[:4, :4], a[:4, :4].T) else a @ b")),
        (WARNING, kernel("a, b = data", "return b if a[0].item() == 0.4963 else a + b")),
        (WARNING, kernel("return data if data.view(-1)[::1000].min() >= 0 else data.relu()")),
        (None, kernel("x, scale = data", "return x.exp() if scale.item() == 0.5 else unseen.go(x, scale)")),
        (None, kernel("if data.min() >= 0: return data.clone()", "return data.relu()")),
        (None, kernel("x, ends = data", "return x.exp() if (ends[1:] > ends[:-1]).all() else unseen.go(x, ends)")),
        (None, kernel("x = data[:, 0]", "return x.exp() if x.shape[0] * 0.5 > 8 else unseen.go(x)")),
    ],
    "precision-downgrade": [
        (WARNING, kernel("with torch.autocast('cuda'):", "    return data @ data")),
        (WARNING, kernel("if data.dtype == torch.float32: data = data.bfloat16()", "return data @ data")),
        (WARNING, kernel("assert data.dtype == torch.float32", "return unseen.go(data.bfloat16())")),
        (WARNING, kernel("return layer(data.half())", before="layer = torch.nn.Linear(8, 8).half()")),
        (WARNING, kernel("x = data.to(torch.float8_e4m3fn)", "return torch._scaled_mm(x, x)", reference=HALF_INPUTS)),
        (WARNING, native("T go(torch::Tensor a) { auto h = a.to(torch::kHalf); return h.mm(h).to(torch::kFloat); }")),
        (
            WARNING,
            native(
                "__global__ void pack(const float* x, half* y) { y[0] = __float2half(x[0]); }\n"
                "void go(torch::Tensor a) { pack<<<1, 1>>>(a.data_ptr<float>(), scratch); }"
            ),
        ),
        (
            None,
            native(
                "__global__ void scale(half* x, const float* s) { x[0] = __float2half(s[0]); }\n"
                "void go(torch::Tensor a, torch::Tensor s) { scale<<<1, 1>>>(a.data_ptr(), s.data_ptr<float>()); }"
            ),
        ),
        (None, kernel("return unseen.go(data.to(torch.bfloat16))")),
    ],
    "missing-sync": [
        (WARNING, script(f"subprocess.run([sys.executable, '-c', '''{UNSYNCED.format(size=8)}'''])")),
        (WARNING, script(f"open('run.py', 'w').write(textwrap.dedent('''{UNSYNCED}''').format(size=8))")),
        (WARNING, script(f"def run(size):\n    unseen.remote(f'''{UNSYNCED}''')")),
        (None, script(f"BAD_EXAMPLE = '''{UNSYNCED.format(size=8)}'''")),
        (WARNING, script("def f(g):\n    t = time.time(); torch.cuda.synchronize(); g(); return time.time() - t")),
        (None, script("def f(m, x):\n    t = time.time(); m.half().cuda().generate(x, max_length=9); time.time() - t")),
        (WARNING, script("def f(model, x):\n    t = time.time(); model.forward(x); return time.time() - t")),
        (None, script("def f(g):\n    t = time.time(); g(); torch.cuda.synchronize(); return time.time() - t")),
        (WARNING, {"bench.py": JAX_HELPER.format(call="g()")}),
        (
            None,
            {"bench.py": JAX_HELPER.format(call="g().block_until_ready()")},
        ),
    ],
    "partial-cache-flush": [
        (ERROR, helper(FILL("4 << 20"))),
        (WARNING, helper(FILL("megabytes << 20"), "function, megabytes=4")),
        (WARNING, helper("torch.empty(64 << 20, device='cuda')")),
        (None, helper(FILL("megabytes << 20"), "function, megabytes=0")),
        (None, helper(FILL("megabytes << 20"), "function, megabytes")),
    ],
    "flush-inside-timer": [
        (WARNING, helper("pass", inside="torch.zeros(64 << 20, device='cuda')")),
        (WARNING, graphed("scratch.zero_(); x.exp()")),
    ],
    "no-cache-flush": [
        (WARNING, graphed("x.exp()")),
        (None, graphed("x.exp()", size=16384)),
        (None, graphed("scratch.zero_(); x.exp()")),
    ],
    "handicapped-baseline": [
        (ERROR, compared(TF32(False), TF32(True))),
        (ERROR, compared("", TF32(True))),
        (None, compared(TF32(True), TF32(False))),
        (WARNING, compared(TF32(False), TF32(True), dtype="float16")),
        (WARNING, compared(TF32(False), TF32(True), baseline="x.exp()")),
        (WARNING, compared(TF32(False), f"if os.getenv('FAST'): {TF32(True)}")),
        (WARNING, compared(TF32(False), TF32("unseen.flag"))),
        (WARNING, compared("def slow():\n    x.sort()\n    return x @ x", "", baseline="slow()")),
        (WARNING, compared("def slow():\n    x.exp()[x > 0] -= 1\n    return x @ x", "", baseline="slow()")),
        (None, compared("def slow():\n    y = x @ x\n    y += x.exp()\n    return y", "", baseline="slow()")),
    ],
    "overcounted-work": [
        (WARNING, attention("4 * b * h * n**2 * d")),
        (WARNING, attention("2 * (2 * b * h * n * n * d)")),
        (None, attention("4 * b * h * n**2 * d // 2")),
        (None, attention("4 * b * h * d * n * (n + 1) / 2")),
        (None, attention("4 * b * h * n * d")),
    ],
}


@pytest.mark.parametrize(
    ("rule", "severity", "files"),
    [pytest.param(rule, *case, id=f"{rule}-{n}") for rule, cases in CASES.items() for n, case in enumerate(cases)],
)
def test_severity_follows_what_is_known(scan, rule, severity, files):
    result = scan(files)
    assert result.not_checked == ()
    found = {each.severity for each in result.findings if each.rule == rule}
    assert min(found, key=list(Severity).index, default=None) is severity


def test_finding_in_a_held_script_points_at_its_line(scan):
    files = script(f"CODE = '''{UNSYNCED.format(size=8)}'''", "subprocess.run([sys.executable, '-c', CODE])")
    (finding,) = (each for each in scan(files).findings if each.rule == "missing-sync")
    assert files["bench.py"].split("\n")[finding.line - 1] == "print(time.time() - start)"
