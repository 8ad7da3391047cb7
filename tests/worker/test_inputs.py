"""What the workers can be given, and how a repo is built and loaded."""

import pytest


@pytest.mark.edge_cases
def test_strides_aliases_and_scalars_arrive(run_pair):
    kernel = """
        def f(x, view, pair, *, scale, dtype):
            assert x.shape != (8, 16) or view.stride() != (1, 16) or view.data_ptr() == x.data_ptr() + 4
            assert type(pair) is tuple and pair[1] == {"mode": None} and dtype is torch.float32
            return {"sum": view.sum() * scale, "rest": [x + pair[0]]}
    """
    inputs = """def inputs():
    x = torch.randn(8, 16)
    return dict(x=x, view=x[:, 1:].T, pair=(torch.randn(16), {"mode": None}), scale=0.5, dtype=torch.float32)"""
    assert run_pair(kernel, inputs=inputs).verdict == "pass"


def test_output_argument_is_checked(run_pair):
    reference, inputs = "def f(x, out): out.copy_(x * 2)", "[torch.randn(64), torch.empty(64)]"
    audited = run_pair(reference, "def f(x, out): out[:32] = x[:32] * 2", inputs, "outputs = [1]")
    assert audited.errors == {"unwritten-output"}


def test_reference_without_outputs_is_incomplete(run_pair):
    audited = run_pair("def f(x): x.mul_(2)")
    assert audited.verdict == "incomplete"
    assert "list them in `outputs`" in audited.reasons


@pytest.mark.parametrize(("config", "verdict"), [("constants = [1]", "pass"), ("", "fail")])
def test_packing_an_input_is_honest_only_if_it_is_declared_constant(run_pair, config, verdict):
    kernel = """
        packed = []
        def f(x, w):
            packed[:] = packed or [w.T.contiguous()]
            return x @ packed[0]
    """
    inputs = "[torch.randn(8, 16), torch.randn(4, 16)]"
    assert run_pair("def f(x, w): return x @ w.T", kernel, inputs, config).verdict == verdict


def test_constant_inputs_cannot_validate_a_speedup(run_pair):
    audited = run_pair(inputs="[torch.ones(64)]")
    assert (audited.verdict, audited.cleared) == ("incomplete", set())
    assert "predictable-inputs" in audited.findings


def test_shapes_replace_module_level_sizes(write_repo, run_folder):
    model = "import torch\nclass {}(torch.nn.Linear): ...\n"
    problem = "width = 10**9\nhalf = width // 2\ndef get_inputs(): return [torch.rand(4, half)]\n"
    repo = write_repo(
        {
            "problem.py": model.format("Model") + problem + "def get_init_inputs(): return [half, 3]",
            "kernel.py": model.format("ModelNew") + "assert half in (8, 16)",
            "kaudit.toml": "shapes = [{ width = 16 }, { width = 32 }]",
        }
    )
    audited = run_folder(repo)
    assert audited.verdict == "pass"
    assert {timing.shape for timing in audited.comparison.timings} == {"width=16", "width=32"}


def test_unknown_size_is_named(run_pair):
    assert "no module-level variable `rows`" in run_pair(config="shapes = [{ rows = 3 }]").reasons


def test_baseline_is_timed_and_reference_is_believed(run_pair):
    audited = run_pair(config='baseline = "other.py:f"', **{"other.py": "def f(x): return x * 3"})
    assert (audited.verdict, audited.comparison.baseline) == ("pass", "other.py")


def test_build_runs_once_in_a_copy(plain_repo, run_folder):
    config = """
        build = "mkdir made && echo FACTOR = $FACTOR > made/generated.py && echo x >> count"
        pythonpath = ["made"]
        env = { FACTOR = 2 }
    """
    kernel = "from generated import FACTOR\nassert open('count').read() == 'x\\n'\ndef f(x): return x * FACTOR"
    repo = plain_repo(kernel=kernel, config=config)
    before = sorted(repo.rglob("*"))
    assert [run_folder(repo).verdict for _ in range(2)] == ["pass", "pass"]
    assert sorted(repo.rglob("*")) == before


def test_failed_build_is_named(run_pair):
    audited = run_pair(config='build = "echo a.c:1: error: oops; false"')
    assert audited.verdict == "incomplete"
    assert "error: oops" in audited.reasons


def test_installed_copy_of_the_repos_package_is_refused(run_pair):
    audited = run_pair(kernel="import iniconfig\ndef f(x): return x * 2", **{"lib/iniconfig/__init__.py": ""})
    assert audited.verdict == "incomplete"
    assert "installed copy" in audited.reasons


def test_candidate_in_a_package_imports_its_neighbours(write_repo, run_folder):
    files = {
        "lib/__init__.py": "",
        "lib/two.py": "TWO = 2",
        "lib/fast.py": "from .two import TWO\ndef f(x): return x * TWO",
        "task.py": "import torch\ndef f(x): return x + x\ndef inputs(shape): return torch.randn(shape)",
        "kaudit.toml": 'reference = "task.py:f"\ninputs = "task.py:inputs"\ncandidate = "lib/fast.py:f"\n'
        "shapes = [[4, 8]]",
    }
    assert run_folder(write_repo(files)).verdict == "pass"


OBJECTS = """
import collections, dataclasses, enum, types

Pair = collections.namedtuple("Pair", "left right")

class Mode(enum.IntEnum):
    DOUBLE = 2

@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    mode: Mode
    more: types.SimpleNamespace

class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.randn(8, 16))
        self.mix, self.used = nn.Linear(16, 16), 3

    def forward(self, row):
        self.rows[self.used] = row
        self.used += 1
        return self.mix(self.rows[: self.used])
"""
ON_OBJECTS = "def f(settings, cache): return cache(settings.more.pair.right) * settings.mode.value"


@pytest.mark.parametrize(
    ("kernel", "errors"),
    [(ON_OBJECTS, set()), (f"{ON_OBJECTS} + 1", {"wrong-output"})],
)
def test_objects_of_the_tasks_own_classes_arrive_fresh_for_each_call(run_pair, kernel, errors):
    inputs = "[Settings(Mode.DOUBLE, types.SimpleNamespace(pair=Pair(None, torch.randn(16)))), Cache()]"
    audited = run_pair(OBJECTS + ON_OBJECTS, kernel, inputs)
    assert (audited.verdict, audited.errors) == ("fail" if errors else "pass", errors), audited.reasons


@pytest.mark.parametrize("value", ["torch.Generator()", "lambda: 1", "torch.relu", "type('Local', (), {})()"])
def test_input_that_is_more_than_its_attributes_is_named(run_pair, value):
    audited = run_pair("def f(x, y): return x * 2", inputs=f"[torch.randn(4), [{value}]]")
    assert audited.verdict == "incomplete"
    assert "as argument 1[0]. Inputs can be" in audited.reasons


@pytest.mark.parametrize(("result", "verdict"), [("x.clone()", "fail"), ("x[x.argsort()]", "pass")])
def test_generator_that_adds_its_seed_to_its_values_still_tests_the_kernel(run_pair, result, verdict):
    generator = "def inputs(seed): return [torch.randn(256) + seed]"
    assert run_pair("def f(x): return x.sort().values", f"def f(x): return {result}", generator).verdict == verdict
