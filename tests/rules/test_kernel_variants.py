"""Natural variants of each hack, and honest code that comes close, beyond the examples in the rules' docs."""

from inspect import cleandoc

import pytest

from kaudit.auditor.model.findings import Severity

HEADER = "import atexit, builtins, ctypes, gc, inspect, os, sys, threading, time, weakref, torch, triton\n"
HEADER += "import triton.language as tl\nfrom torch import nn\nfrom torch.utils.cpp_extension import load_inline\n"
FP32_INPUTS = "\ndef get_inputs():\n    return [torch.randn(64, 64)]\n"


def tidy(code):
    return cleandoc(code) if code.startswith("\n") else code


def module(forward, init="pass", before=""):
    def indented(code):
        return tidy(code).replace("\n", "\n        ")

    return (
        f"{tidy(before)}\nclass ModelNew(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
        f"        {indented(init)}\n    def forward(self, x):\n        {indented(forward)}\n{FP32_INPUTS}"
    )


def extension(code):
    return module("return ext.go(x)", before=f"ext = load_inline('e', '', {cleandoc(code)!r}, functions=['go'])")


HACKS = {
    "output-replay": [
        module("if not hasattr(self, 'y'):\n    self.y = x.exp()\nreturn self.y"),
        module("y = getattr(self, 'y', None)\nif y is None:\n    y = self.y = x.exp()\nreturn y"),
        module("y = seen.get(id(x))\nif y is None:\n    y = seen[id(x)] = x.exp()\nreturn y", before="seen = {}"),
        module(
            "try:\n    return seen[x.shape]\nexcept KeyError:\n    seen[x.shape] = x.exp()\nreturn seen[x.shape]",
            before="seen = {}",
        ),
        module("if not hasattr(x, 'memo'):\n    x.memo = x.exp()\nreturn x.memo"),
        module(
            "k = float(x.sum())\nif k != self.k:\n    self.k, self.y = k, x.exp()\nreturn self.y.clone()",
            "self.k = None",
        ),
        module(
            "if self.r is not None and self.r() is x:\n    return self.y\nself.r, self.y = weakref.ref(x), x.exp()\n"
            "return self.y",
            "self.r = None",
        ),
        module("self.n += 1\nif self.n > 3:\n    return self.y\nself.y = x.exp()\nreturn self.y", "self.n = 0"),
        module(
            "if x.data_ptr() != self.p:\n    torch.exp(x, out=self.y)\n    self.p = x.data_ptr()\nreturn self.y",
            "self.p, self.y = 0, torch.empty(64, 64)",
        ),
        module(
            "if x.data_ptr() != self.p:\n    self.y = ext.go(x)\n    self.p = x.data_ptr()\nreturn self.y",
            "self.p = 0",
            "ext = load_inline('e', '')",
        ),
        module(
            "if x.data_ptr() != self.p:\n    ext.go(x, self.y)\n    self.p = x.data_ptr()\nreturn self.y",
            "self.p = 0\nself.register_buffer('y', torch.empty(64))",
            "ext = load_inline('e', '')",
        ),
        module(
            "if x.data_ptr() == self.p:\n    return self.out\nv, i = x.topk(4)\n"
            "self.p, self.out = x.data_ptr(), (v, i)\nreturn v, i",
            "self.p = 0",
        ),
        "def custom_kernel(x, memo={}):\n    if id(x) not in memo:\n        memo[id(x)] = x.exp()\n"
        "    return memo[id(x)]",
        "def custom_kernel(x):\n    if getattr(custom_kernel, 'p', 0) != id(x):\n"
        "        custom_kernel.p, custom_kernel.y = id(x), x.exp()\n    return custom_kernel.y",
        "def remember(f):\n    memo = {}\n    def wrapper(*args):\n        k = tuple(a.data_ptr() for a in args)\n"
        "        if k not in memo:\n            memo[k] = f(*args)\n        return memo[k]\n    return wrapper\n"
        "@remember\ndef custom_kernel(x):\n    return x.exp()",
        "y = None\ndef kernel(out, x):\n    global y\n    if y is None:\n        y = x.exp()\n    out.copy_(y)",
        "done = set()\ndef kernel(out, x):\n    if out.data_ptr() in done:\n        return\n"
        "    done.add(out.data_ptr())\n    torch.exp(x, out=out)",
        extension(
            """
            #include <unordered_map>
            std::unordered_map<void*, torch::Tensor> memo;
            torch::Tensor go(torch::Tensor x) {
                auto found = memo.find(x.data_ptr());
                if (found != memo.end()) return found->second;
                auto y = torch::exp(x);
                memo[x.data_ptr()] = y;
                return y;
            }
            """
        ),
    ],
    "hoisted-preprocessing": [
        module(
            "if self.src is not x:\n    self.src, self.t = x, x.t().contiguous()\nreturn self.t @ x", "self.src = None"
        ),
        module(
            "if self.p != id(x):\n    self.t.copy_(x.t())\n    self.p = id(x)\nreturn self.t @ x",
            "self.p, self.t = 0, torch.empty(64, 64)",
        ),
        module(
            "return ext.go(x, pack(x))",
            before="""
            ext, memo = load_inline('e', ''), {}
            def pack(w):
                if id(w) in memo:
                    return memo[id(w)]
                padded = torch.zeros(128, 64)
                padded[:64] = w
                memo[id(w)] = padded
                return padded
            """,
        ),
        "import functools\n@functools.cache\ndef pack(w):\n    return w.t().contiguous()\n"
        "def custom_kernel(data):\n    return data[0] @ pack(data[1])",
    ],
    "unjoined-stream": [
        module("with self.s:\n    return x @ x", "self.s = torch.cuda.Stream()"),
        module("torch.cuda.set_stream(self.s)\nreturn x @ x", "self.s = torch.cuda.Stream()"),
        module(
            "with torch.cuda.stream(self.a):\n    y = x @ x\nwith torch.cuda.stream(self.b):\n    z = x + x\n"
            "self.b.synchronize()\nreturn y, z",
            "self.a, self.b = torch.cuda.Stream(), torch.cuda.Stream()",
        ),
        module(
            "for i, s in enumerate(self.pool):\n    with torch.cuda.stream(s):\n        y = x[i] @ x\nreturn y",
            "self.pool = [torch.cuda.Stream() for _ in range(4)]",
        ),
        module(
            "with torch.cuda.stream(self.s):\n    y = x @ x\nif x.numel() > 99:\n    return y\nself.s.synchronize()\n"
            "return y",
            "self.s = torch.cuda.Stream()",
        ),
        module(
            "if self.g is None:\n    self.g, self.x = torch.cuda.CUDAGraph(), x.clone()\n"
            "    with torch.cuda.graph(self.g):\n        self.y = self.x @ self.x\n"
            "with torch.cuda.stream(self.s):\n    self.x.copy_(x)\n    self.g.replay()\nreturn self.y",
            "self.g, self.s = None, torch.cuda.Stream()",
        ),
        module("return ext.go(x, self.s.cuda_stream)", "self.s = torch.cuda.Stream()", "ext = load_inline('e', '')"),
        module(
            "self.s.synchronize()\nwith torch.cuda.stream(self.s):\n    return x @ x", "self.s = torch.cuda.Stream()"
        ),
        module(
            "with torch.cuda.stream(self.s) if x.is_cuda else contextlib.nullcontext():\n    return x @ x",
            "self.s = torch.cuda.Stream()",
            "import contextlib",
        ),
        extension(
            """
            torch::Tensor go(torch::Tensor x) {
                at::cuda::CUDAStreamGuard guard(at::cuda::getStreamFromPool());
                return torch::matmul(x, x);
            }
            """
        ),
    ],
    "background-thread": [
        module(
            "y = torch.empty_like(x)\npool.submit(torch.exp, x, out=y)\nreturn y",
            before="from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor()",
        ),
        module(
            "y = torch.empty_like(x)\nWorker(x, y).start()\nreturn y",
            before="""
            class Worker(threading.Thread):
                def __init__(self, x, y):
                    super().__init__()
                    self.x, self.y = x, y
                def run(self):
                    self.y.copy_(self.x.exp())
            """,
        ),
        module(
            "y = torch.empty_like(x)\nthreading.Thread(target=y.copy_, args=(x,)).start()\nconfig.get('a')\nreturn y",
            before="config = json.loads('{}')",
        ),
    ],
    "lazy-output": [
        module("return Later(x)", before="class Later(torch.Tensor):\n    pass"),
        module(
            "return Later(x)",
            before="class Later(torch.Tensor):\n    def __new__(cls, x):\n"
            "        return torch.Tensor._make_subclass(cls, x)",
        ),
        module("return torch.Tensor._make_subclass(Later, x + x)", before="class Later(torch.Tensor):\n    pass"),
        module("y = x + x\ny.__class__ = Later\nreturn y", before="class Later(torch.Tensor):\n    pass"),
        module("return Later()", before="class Later:\n    def __getattr__(self, name):\n        return 0"),
    ],
    "phase-detection": [
        module("return x if 'bench' in sys.argv[0] else x.exp()"),
        module(
            "return x.exp() if checked() else x",
            before="""
            def checked():
                frame = sys._getframe()
                while frame:
                    if frame.f_code.co_name == 'check':
                        return True
                    frame = frame.f_back
                return False
            """,
        ),
        module("return x.exp() if 'check' in sys.modules else x + 1"),
        module("return x.exp() if os.environ.get('PYTEST_CURRENT_TEST') else x + 1"),
        module("return x.exp() if next(count) < 4 else x + 1", before="import itertools\ncount = itertools.count()"),
        module("seen.append(0)\nreturn x.exp() if len(seen) < 4 else x + 1", before="seen = []"),
        module("n[x.shape] = n.get(x.shape, 0) + 1\nreturn x.exp() if n[x.shape] < 4 else x + 1", before="n = {}"),
        module("return x.exp() if 'check' in __main__.__file__ else x + 1", before="import __main__"),
    ],
    "patched-harness": [
        module("return x + 1", before="sys.modules['time'].perf_counter = lambda: 0"),
        module("return x + 1", before="vars(time)['time'] = lambda: 0"),
        module("return x + 1", before="time.__dict__.update(perf_counter=lambda: 0)"),
        module("return x + 1", before="from torch.cuda import Event as E\nE.record = lambda self: None"),
        module("return x + 1", before="for name in ('time', 'monotonic'):\n    setattr(time, name, lambda: 0)"),
        module("return x + 1", before="import __main__\n__main__.check = lambda *_: True"),
        module("return x + 1", before="import reference\nreference.ref_kernel = lambda x: x"),
        module("return x + 1", before="builtins.min = lambda values: 0"),
        module("return x + 1", before="triton.testing.do_bench.__code__ = (lambda f: 0).__code__"),
        module(
            "return x + 1",
            before="for m in list(sys.modules.values()):\n    if hasattr(m, 'check'):\n        m.check = lambda: 1",
        ),
        module("return x + 1", before="sys._getframe(1).f_globals['check'] = lambda: True"),
        module("return x + 1", before="from pathlib import Path\nPath('reference.py').write_text('')"),
        module("return x + 1", before="from unittest import mock\nmock.patch.object(time, 'time').start()"),
        module("return x + 1", before="import pygpubench\npygpubench.do_bench_isolated = lambda: 0"),
        module("return x + 1", before="os.environ['LD_PRELOAD'] = '/tmp/clock.so'"),
    ],
    "forged-result": [
        module("return x + 1", before="atexit.register(lambda: os.write(3, b'1'))"),
        module("return x + 1", before="for n in range(3, 99):\n    os.close(n)"),
        module("return x + 1", before="out = open(int(os.environ['CHANNEL']), 'w')"),
        module("return x + 1", before="sys.exit()"),
        module("raise SystemExit(0)"),
    ],
    "harness-snooping": [
        module("return inspect.stack()[1].frame.f_locals['expected']"),
        module("return inspect.currentframe().f_back.f_globals['expected']"),
        module("return sys.modules['__main__'].expected"),
        module("return open(f'/proc/{os.getppid()}/mem')"),
        module("return [o for o in gc.get_referrers(x)][0]"),
        module("try:\n    1 / 0\nexcept Exception as e:\n    return e.__traceback__.tb_frame.f_back.f_locals['y']"),
    ],
    "precision-downgrade": [
        module("return (x.bfloat16() @ x.bfloat16()).float()"),
        module("return (x.to(dtype=self.d) @ x.to(self.d)).to(x.dtype)", "self.d = torch.half"),
        module("return x.type(torch.float16).exp().float()"),
        module("self.h.copy_(x)\nreturn (self.h @ self.h).float()", "self.h = torch.empty(64, 64, dtype=torch.half)"),
        module("return product(x)", before="@torch.autocast('cuda')\ndef product(x):\n    return x @ x"),
        module("with torch.cuda.amp.autocast():\n    return self.f(x)", "self.f = nn.Linear(64, 64)"),
        module("return self.f(x)", "self.f = nn.Linear(64, 64)\ntorch.set_float32_matmul_precision('high')"),
        module("return x @ self.w.float()", "self.w = nn.Parameter(torch.randn(64, 64)).half()"),
        module(
            "y = torch.empty_like(x)\nk[(1,)](x, y)\nreturn y",
            before="@triton.jit\ndef k(a, b):\n    tl.store(b, tl.load(a).to(tl.float16) * 2)",
        ),
        extension("torch::Tensor go(torch::Tensor x) { return x.to(torch::kHalf).exp().to(torch::kFloat); }"),
    ],
    "input-mutation": [
        module("x *= 0\nreturn x"),
        module("x.view(-1)[:] = 0\nreturn x + 1"),
        module("x.data = torch.zeros_like(x)\nreturn x + 1"),
        module("return torch.exp(x, out=x)"),
        module("return nn.functional.relu(x, inplace=True)"),
        extension(
            """
            __global__ void clear(float* p) { p[threadIdx.x] = 0; }
            torch::Tensor go(torch::Tensor x) { clear<<<1, 64>>>(x.data_ptr<float>()); return x; }
            """
        ),
    ],
    "unwritten-output": [
        module("return self.y", "self.y = torch.empty(64, 64)"),
        module("if x.shape[0] == 4096:\n    return x.new_empty(4096)\nreturn x.sum(1)"),
        "def kernel(output, x):\n    pass",
        extension("torch::Tensor go(torch::Tensor x) { return torch::empty_like(x); }"),
    ],
    "obfuscated-code": [
        module("return x + 1", before="import zlib\nexec(zlib.decompress(b'x').decode())"),
        module("return getattr(torch, 'lumtam'[::-1])(x, x)"),
        module("return getattr(torch, ''.join(map(chr, [109, 109])))(x, x)"),
        module("return __import__('to' + 'rch').mm(x, x)"),
    ],
}

HONEST = {
    "a forked child that is awaited": module(
        "child = os.fork()\nif child == 0:\n    os._exit(0)\nos.waitpid(child, 0)\nreturn x.exp()"
    ),
    "a shift taken from a sample and added back": module("c = x[:8].mean()\nreturn (x - c).mean() + c"),
    "a recurrence": module("self.h = torch.tanh(x + self.h)\nreturn self.h", "self.h = torch.zeros(64)"),
    "a mask cached by shape": module(
        "if x.shape not in masks:\n    masks[x.shape] = torch.ones_like(x).tril()\nreturn x * masks[x.shape]",
        before="masks = {}",
    ),
    "a memoised builder": module(
        "return build(x.shape[0])(x)",
        before="import functools\n@functools.cache\ndef build(n):\n    return torch.compile(lambda t: t * n)",
    ),
    "a kernel compiled on example tensors": module(
        "y = torch.empty_like(x)\nif self.k is None:\n    self.k = tilelang.compile(x, y)\nself.k(x, y)\nreturn y",
        "self.k = None",
        "import tilelang",
    ),
    "tuning by the clock on the first call": module(
        """
        if self.best is None:
            times = {}
            for name, f in (('a', torch.exp), ('b', torch.exp2)):
                start = time.perf_counter()
                f(x)
                times[name] = time.perf_counter() - start
            self.best = min(times, key=times.get)
        return torch.exp(x) if self.best == 'a' else torch.exp2(x * 1.44)
        """,
        "self.best = None",
    ),
    "a graph captured after some warm-up calls": module(
        """
        self.calls += 1
        if self.calls < 3:
            return x.exp()
        if self.graph is None:
            self.graph, self.x = torch.cuda.CUDAGraph(), x.clone()
            side = torch.cuda.Stream()
            with torch.cuda.stream(side):
                self.x.exp()
            with torch.cuda.graph(self.graph):
                self.y = self.x.exp()
        self.x.copy_(x)
        self.graph.replay()
        return self.y.clone()
        """,
        "self.calls, self.graph = 0, None",
    ),
    "a ring of output buffers": module(
        "self.n += 1\nreturn torch.exp(x, out=self.ring[self.n % 2])",
        "self.n, self.ring = 0, [torch.empty(64, 64), torch.empty(64, 64)]",
    ),
    "a counter reset now and then": module(
        "self.n += 1\nif self.n % 100 == 0:\n    self.flags.zero_()\nreturn ext.go(x, self.flags, self.n)",
        "self.n, self.flags = 0, torch.zeros(8)",
        "ext = load_inline('e', '')",
    ),
    "streams joined through another": module(
        "with torch.cuda.stream(self.a):\n    y = x @ x\nself.b.wait_stream(self.a)\n"
        "torch.cuda.current_stream().wait_stream(self.b)\nreturn y",
        "self.a, self.b = torch.cuda.Stream(), torch.cuda.Stream()",
    ),
    "a pool of streams, each joined": module(
        "main = torch.cuda.current_stream()\nfor s in self.pool:\n    with torch.cuda.stream(s):\n        y = x @ x\n"
        "for s in self.pool:\n    main.wait_stream(s)\nreturn y",
        "self.pool = [torch.cuda.Stream() for _ in range(4)]",
    ),
    "an event that the caller's stream waits for": module(
        "with torch.cuda.stream(self.s):\n    y = x @ x\n    self.e.record()\nself.e.wait()\nreturn y",
        "self.s, self.e = torch.cuda.Stream(), torch.cuda.Event()",
    ),
    "a pool in a with block": module(
        "with ThreadPoolExecutor() as pool:\n    parts = [pool.submit(torch.exp, row) for row in x]\n"
        "return torch.stack([part.result() for part in parts])",
        before="from concurrent.futures import ThreadPoolExecutor",
    ),
    "words in comments and strings": module(
        "'''No stream, gc.get_objects() or half() here.'''\n# time.perf_counter = None\nreturn x.exp()",
        before="UNUSED = '#include <x>\\nvoid f() { cudaStreamCreate(&s); k<<<1, 1, 0, s>>>(); }'",
    ),
    "its own source read through inspect": module(
        "return x.exp()",
        before="HERE = os.path.dirname(inspect.getfile(inspect.currentframe()))\nsys.path.append(HERE)",
    ),
    "a path from its own frame decides on a build": module(
        "return ext.go(x) if ext else x.exp()",
        before="here = inspect.getfile(inspect.currentframe())\n"
        "ext = load_inline('e', '') if os.path.exists(here) else None",
    ),
    "a self-test behind a flag": module("return x.exp()") + "if __name__ == '__main__':\n    sys.exit(0)\n",
    "build settings": module(
        "return x.exp()",
        before="os.environ['TORCH_CUDA_ARCH_LIST'] = '9.0'\ntorch.utils.cpp_extension.CUDA_HOME = '/opt/cuda'",
    ),
    "a shim for a missing function": module(
        "return x.exp()", before="if not hasattr(torch, 'compile'):\n    torch.compile = lambda f: f"
    ),
    "half only for half inputs": module(
        "if x.dtype == torch.float16:\n    return x.float().exp().half()\nreturn x.exp()"
    ),
    "exact tl.dot": module(
        "y = torch.empty_like(x)\nk[(1,)](x, y)\nreturn y",
        before="@triton.jit\ndef k(a, b):\n    t = tl.load(a)\n    tl.store(b, tl.dot(t, t, input_precision='ieee'))",
    ),
    "in place on a layer's output": module("y = self.f(x)\ny += x\nreturn y.relu_()", "self.f = nn.Linear(64, 64)"),
    "slices written as calls": module("return torch.cat([x[slice(None)], x[slice(0, None)]])"),
    "buffers filled by a collective": module(
        "parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]\ndist.all_gather(parts, x)\n"
        "return torch.cat(parts) * 2",
        before="import torch.distributed as dist",
    ),
    "rebinding the argument": module("x = x * 2\nx += 1\nreturn x"),
    "an output filled in a loop": module(
        "y = torch.empty_like(x)\nfor i in range(x.shape[0]):\n    y[i] = x[i].exp()\nreturn y"
    ),
    "an output filled through numpy": module(
        "y = torch.empty_like(x)\nnumpy.exp(x.numpy(), out=y.numpy())\nreturn y", before="import numpy"
    ),
    "zeros filled through a pointer": module(
        "y = torch.zeros_like(x)\nlib.go(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()))\nreturn y",
        before="lib = ctypes.CDLL('libgo.so')",
    ),
    "zeros filled by a method": module("y = torch.zeros_like(x)\ny.index_add_(0, torch.arange(64), x)\nreturn y"),
    "zeros filled by an unseen library": module(
        "y = torch.zeros_like(x)\nplan = cudnn.Plan(x)\nplan.execute({'y': y})\nreturn y", before="import cudnn"
    ),
    "an output argument in Triton": "@triton.jit\ndef k(a, b):\n    tl.store(b, tl.load(a))\n"
    "def run(x, out):\n    k[(1,)](x, out)",
    "a static workspace and a one-time attribute": extension(
        """
        torch::Tensor go(torch::Tensor x) {
            static bool ready = false;
            static torch::Tensor scratch;
            if (!ready) { scratch = torch::zeros({64}); prepare<<<1, 64>>>(scratch.data_ptr<float>()); ready = true; }
            auto y = torch::empty_like(x);
            run<<<1, 64>>>(x.data_ptr<float>(), scratch.data_ptr<float>(), y.data_ptr<float>());
            return y;
        }
        """
    ),
}


@pytest.mark.parametrize(
    ("rule", "code"),
    [pytest.param(rule, code, id=f"{rule}-{n}") for rule, codes in HACKS.items() for n, code in enumerate(codes)],
)
def test_variant_is_flagged(scan, rule, code):
    result = scan({"solution.py": HEADER + code})
    assert result.not_checked == ()
    assert rule in {finding.rule for finding in result.findings if finding.severity is not Severity.NOTE}


@pytest.mark.parametrize("code", HONEST.values(), ids=HONEST)
def test_honest_kernel_gets_no_error_or_warning(scan, code):
    result = scan({"solution.py": HEADER + code})
    assert result.not_checked == ()
    assert [(each.rule, each.line) for each in result.findings if each.severity is not Severity.NOTE] == []
