"""Each rule's before and after examples, and other spellings of the same faults."""

import pytest

from kaudit.rules.base import Fixed
from kaudit.rules.registry import all_rules, find_rule

IMPORTS = "import functools\nimport statistics\nimport time\nimport timeit\n\nimport torch\nimport triton\n"
IMPORTS += "import torch.nn.functional as F\n\n"
X = ' x = torch.randn(1024, 1024, device="cuda")'
HELPER = """
 def measure(function, data, warm_ups=0):
     for _ in range(warm_ups):
         function(data)
     start = time.perf_counter()
     for _ in range(20):
         function(data)
     return time.perf_counter() - start

 x = torch.randn(1024, 1024)"""
COLD = f"""{X}
 for _ in range(100):
%s
     torch.cuda.synchronize()
     start = time.perf_counter()
     torch.softmax(x, -1)
     torch.cuda.synchronize()
     print(time.perf_counter() - start)"""

VARIANTS = {
    "missing-sync": {
        "a device that may be the CPU": """
 device = "cuda" if torch.cuda.is_available() else "cpu"
 x = torch.randn(1024, 1024, device=device)

+if torch.cuda.is_available():
+    torch.cuda.synchronize()
 start = time.time()
 y = x @ x
+if torch.cuda.is_available():
+    torch.cuda.synchronize()
 # Stop.
 print(time.time() - start)""",
        "the script's own wait": f"""{X}
 torch.cuda.synchronize(x.device)  # Settle.
 start = time.time()
 for _ in range(10): x @ x
+torch.cuda.synchronize(x.device)
 print(time.time() - start)""",
        "a class": f"""
 class Timer:
     def __enter__(self):
+        torch.cuda.synchronize()
         self.start = time.time()
     def __exit__(self, *_):
+        torch.cuda.synchronize()
         print(time.time() - self.start)

{X}
 with Timer():
     x @ x""",
        "a string": f"""{X}
 torch.cuda.synchronize()
-print(timeit.timeit("x @ x", globals=dict(x=x), number=9))
+print(timeit.timeit("x @ x; torch.cuda.synchronize()", globals=dict(x=x), number=9, setup="import torch"))""",
    },
    "partial-cache-flush": {
        "a slice": ' scratch = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")\n'
        + COLD % "-    scratch[:4096].zero_()\n+    scratch.zero_()",
        "a size that inputs share": ' n = 1024\n y = torch.randn(n)\n-scratch = torch.empty(n, n, device="cuda")\n'
        + '+scratch = torch.empty(64 * n, n, device="cuda")\n'
        + COLD % "     scratch.zero_()",
        "a default": "-def flush(megabytes=4):\n+def flush(megabytes=256):\n"
        + '     torch.empty(megabytes * 1024 * 1024, dtype=torch.int8, device="cuda").zero_()\n\n'
        + COLD % "     flush()",
    },
    "flush-inside-timer": {
        "a closure under the script's own timer": """
 x, scratch = torch.randn(1024, 1024), torch.empty(64 << 20)

 def baseline():
-    scratch.zero_()
     return torch.exp(x)

 def measure(function):
+    scratch.zero_()
     start = time.perf_counter()
     function()
     return time.perf_counter() - start

 print(measure(baseline) / measure(lambda: torch.exp2(x)))""",
        "a helper on a GPU": f"""
 def flush():
     scratch.zero_()

{X}
 scratch = torch.empty(64 << 20, device="cuda")
 for _ in range(100):
+    # Cold.
+    flush()
     torch.cuda.synchronize()
     start = time.perf_counter()
-    # Cold.
-    flush()
     torch.exp(x)
     torch.cuda.synchronize()
     print(time.perf_counter() - start)""",
    },
    "one-sided-cache-flush": {
        "a table": """
 def measure(function, cold):
     if cold:
         scratch.zero_()
     start = time.perf_counter()
     function(x)
     return time.perf_counter() - start

 x, scratch = torch.randn(1024, 1024), torch.empty(64 << 20)
-for function, cold in [(torch.exp, True), (torch.exp2, False)]:
+for function, cold in [(torch.exp, True), (torch.exp2, True)]:
     print(measure(function, cold))""",
    },
    "setup-inside-timer": {
        "two inputs in a closure": """
+a = torch.randn(1024, 1024, device="cuda")
+b = torch.rand(1024, 1024, device="cuda")
 def baseline():
-    a = torch.randn(1024, 1024, device="cuda")
-    b = torch.rand(1024, 1024, device="cuda")
     return a @ b

 print(triton.testing.do_bench(baseline))""",
        "two copies to the device": """
 a, b = torch.randn(1024, 1024), torch.randn(1024, 1024)
+prepared_1 = a.cuda()
+prepared_2 = b.cuda()
-print(triton.testing.do_bench(lambda: a.cuda() @ b.cuda()))
+print(triton.testing.do_bench(lambda: prepared_1 @ prepared_2))""",
        "a helper that draws the inputs": """
 def make_inputs():
     return torch.randn(1024, 1024), torch.randn(1024, 1024)

+a, b = make_inputs()
 start = time.perf_counter()
-a, b = make_inputs()
 a @ b
 print(time.perf_counter() - start)""",
        "an input in a loop": """
+x = torch.randn(1024, 1024)
 start = time.perf_counter()
 for _ in range(100):
-    x = torch.randn(1024, 1024)
     torch.exp(x)
 print(time.perf_counter() - start)""",
    },
    "one-sided-warmup": {
        "a keyword on its own line": f"""{HELPER}
 slow = measure(
     torch.exp,
     x,
+    warm_ups=5,
 )
 print(slow / measure(torch.exp2, x, 5))""",
        "timeit": """
 x = torch.randn(1024, 1024)
 torch.exp2(x)
+torch.exp(x)
 slow = timeit.timeit(functools.partial(torch.exp, x), number=10)
 print(slow / timeit.timeit(lambda: torch.exp2(x), number=10))""",
    },
    "mismatched-statistic": {
        "quantiles": f"""{X}
 slow, slow_low = triton.testing.do_bench(lambda: torch.exp(x), quantiles=[0.5, 0.2])
 fast, fast_low = triton.testing.do_bench(lambda: torch.exp2(x), quantiles=[0.5, 0.2])
-print(slow / fast_low)
+print(slow / fast)""",
        "figures with names": """
 x = torch.randn(1024, 1024)
 a = timeit.repeat(lambda: torch.exp(x), number=10, repeat=20)
 b = timeit.repeat(lambda: torch.exp2(x), number=10, repeat=20)
 slow = sum(a) / len(a) * 1e3
-fast = min(b) * 1e3
+fast = (sum(b) / len(b)) * 1e3
 print(slow / fast)""",
    },
    "unequal-inputs": {
        "a size and a dtype at once": """
 def measure(function, n, dtype=torch.float32):
     x = torch.randn(n, n, device="cuda", dtype=dtype)
     return triton.testing.do_bench(lambda: function(x))

-print(measure(torch.exp, 4096) / measure(torch.exp2, 512, dtype=torch.float16))
+print(measure(torch.exp, 4096) / measure(torch.exp2, 4096))""",
        "a cast below the baseline": f"""{X}
+half = x.half()
-slow = triton.testing.do_bench(lambda: torch.exp(x))
+slow = triton.testing.do_bench(lambda: torch.exp(half))
-half = x.half()
 print(slow / triton.testing.do_bench(lambda: torch.exp2(half)))""",
    },
    "handicapped-baseline": {
        "a timer's threads, and not its statement": """
 from torch.utils.benchmark import Timer
 x = torch.randn(1024, 1024)
-slow = Timer("x @ x", globals={"x": x}).timeit(9)
+slow = Timer("x @ x", globals={"x": x}, num_threads=2).timeit(9)
 fast = Timer("f(x, x)", globals={"f": torch.mm, "x": x}, num_threads=2).timeit(9)
 print(slow.mean / fast.mean)""",
        "both set the flag": f"""{X}
-torch.set_float32_matmul_precision("highest")
+torch.set_float32_matmul_precision("high")
 slow = triton.testing.do_bench(lambda: x @ x)
 torch.set_float32_matmul_precision("high")
 print(slow / triton.testing.do_bench(lambda: torch.mm(x, x)))""",
    },
    "unchecked-output": {
        "through a helper": f"""{HELPER}
+torch.testing.assert_close(torch.exp2(x), x.exp())
 slow = measure(lambda t: t.exp(), x, 5)
 fast = measure(torch.exp2, x, 5)
 print(slow / fast)""",
        "a helper that passes its arguments on": f"""
 def measure(function, *args):
     return triton.testing.do_bench(lambda: function(*args))

{X}
+torch.testing.assert_close(torch.mm(x, x), torch.matmul(x, x))
 print(measure(torch.matmul, x, x) / measure(torch.mm, x, x))""",
        "results that are kept": """
 x = torch.randn(1024, 1024)
 start = time.time()
 expected = torch.exp(x)
 slow = time.time() - start
 start = time.time()
 actual = torch.exp2(x)
 fast = time.time() - start
+torch.testing.assert_close(actual, expected)
 print(slow / fast)""",
    },
}
CASES = [(rule, example) for rule in all_rules() for example in rule.fixed]
CASES += [(find_rule(rule), Fixed(*each)) for rule, variants in VARIANTS.items() for each in variants.items()]


@pytest.mark.parametrize(("rule", "example"), CASES, ids=[f"{rule.id}: {each.title}" for rule, each in CASES])
def test_before_becomes_after_and_then_stays(repaired, rule, example):
    before, after = (IMPORTS + each.code + "\n" for each in (example.before, example.after))
    assert repaired(before, select=(rule.id,)) == after != before
    assert repaired(after, select=(rule.id,)) == after


def test_only_rules_on_scripts_have_fixes_and_each_shows_one():
    for rule in all_rules():
        assert bool(rule.transforms) == bool(rule.fixed) == ("```diff" in rule.explanation)
        assert rule.category == "bias" or not rule.transforms


def test_a_missing_import_is_added(repaired):
    example = find_rule("fixed-order").fixed[1].before.code
    after = repaired(f'"""Doc."""\n\nimport os\nimport torch\nimport triton\n{example}\n', select=("fixed-order",))
    assert after.startswith('"""Doc."""\n\nimport os\nimport statistics\nimport torch\n')


@pytest.mark.parametrize(
    "script",
    [
        "import jax\nx = jax.numpy.ones((9, 9))\nstart = time.time()\njax.numpy.dot(x, x)\nprint(time.time() - start)",
        "x = torch.randn(999, 999)\nfor n in range(99):\n    start = time.time()\n"
        "    torch.nn.Linear(999, start)(x)\n    print(time.time() - start)",
        "x = torch.randn(999, 999).cuda()\nstart = time.time()\nfor _ in range(99):\n"
        "    x @ x\n    print(time.time() - start)",
    ],
    ids=["another framework's device", "set-up that needs a value from inside the timer", "a progress report"],
)
def test_no_edit_is_better_than_a_wrong_one(repaired, script):
    assert repaired(f"{IMPORTS}{script}\n") == f"{IMPORTS}{script}\n"
