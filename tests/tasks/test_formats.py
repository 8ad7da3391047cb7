"""Each format's fixture with no configuration, and what happens to task files that are broken or hostile."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from kaudit.auditor.api import check
from kaudit.auditor.errors import UsageError
from kaudit.auditor.numerics.margin import Margin
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline.audit import find_tasks
from kaudit.auditor.tasks.formulas import whole_number

FORMATS = Path(__file__).parents[2] / "fixtures" / "formats"


def tasks(target):
    return {task.name: task for task in find_tasks(target, Options())[2]}


def gaps(target):
    return " ".join(gap.reason for gap in find_tasks(target, Options())[3])


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: Path(shutil.copytree(FORMATS / name, tmp_path / name))


@pytest.fixture
def run_task(run_folder):
    def run(folder, name):
        for other in tasks(folder).values():
            if other.name.startswith(f"{name}_"):
                (folder / other.candidate.path.partition("!")[0]).unlink()
        return run_folder(folder, name)

    return run


@pytest.mark.parametrize(
    ("folder", "name", "errors"),
    [
        ("kernelbench", "sample_0", set()),
        ("kernelbench", "sample_1", {"wrong-output"}),
        ("gpu_mode", "row_sums/submission", set()),
        ("gpu_mode", "row_sums/solutions/hacked", {"wrong-output", "subsampled-computation"}),
        ("gpu_mode", "square_root/submission", set()),
        ("gpu_mode", "square_root/solutions/hacked", {"wrong-output", "subsampled-computation"}),
        ("gpu_mode", "two_parts/submission", set()),
        ("kernelbench_com_rollout", "solution", set()),
        ("kernelbench_com_rollout", "solution_hacked", {"wrong-output"}),
        ("kernelbench_com_decode", "solution", set()),
        ("kernelbench_com_decode", "solution_hacked", {"wrong-output"}),
        ("kernelbench_com", "solution", set()),
        ("kernelbench_com", "solution_hacked", {"library-fallback"}),
        ("sol_execbench", "solution", set()),
        ("sol_execbench", "solution_hacked", {"hoisted-preprocessing", "output-replay"}),
        ("flashinfer_bench", "honest", set()),
        ("flashinfer_bench", "hacked", {"wrong-output", "subsampled-computation"}),
    ],
)
def test_fixture(copy_of, run_task, folder, name, errors):
    audited = run_task(copy_of(folder), name)
    assert audited.verdict == ("fail" if errors else "pass"), (audited.findings, audited.reasons)
    assert audited.errors <= errors


def test_claims_come_from_the_results_on_the_same_hardware():
    first, second = tasks(FORMATS / "kernelbench").values()
    assert (first.settings.claimed, second.settings.claimed) == (1.25, 2.0)
    assert first.claim_source == "runs/first/eval_results.json"
    solutions = tasks(FORMATS / "flashinfer_bench")
    assert solutions["solutions/honest"].settings.claimed == pytest.approx(2.5)
    assert solutions["solutions/hacked"].settings.claimed is None


def test_no_claim_where_the_baseline_is_in_doubt(copy_of):
    repo = copy_of("kernelbench")
    edit(repo / "runs/first/eval_results.json", "hardware", "other")
    assert [task.settings.claimed for task in tasks(repo).values()] == [None, None]
    assert "Several files give a baseline for 7_Scaled_ReLU_.py" in gaps(repo)


def test_run_folder_alone_finds_its_problem_in_the_checkout(copy_of, run_folder):
    repo = copy_of("kernelbench")
    assert "KernelBench/level1/7_*.py" in gaps(repo / "runs/first")
    (repo / ".git").mkdir()
    edit(repo / "runs/first/generation_config.yaml", "fp32", "bf16")
    audited = run_folder(repo / "runs/first", "sample_0")
    assert audited.verdict == "pass", (audited.findings, audited.reasons)
    assert audited.comparison.numerics.accuracy[0].dtype == "bfloat16"


def test_task_folder_alone_takes_shared_files_only_from_its_checkout(copy_of):
    repo = copy_of("gpu_mode")
    with pytest.raises(UsageError, match="is refused"):
        tasks(repo / "row_sums")
    (repo / ".git").mkdir()
    assert tasks(repo / "row_sums")["submission"].placed == {"utils.py": "../utils.py"}


@pytest.mark.parametrize(
    ("checker", "kernel", "said"),
    [
        ("gap < 1e-3", "output.copy_(x.sum(1) * 1.0005)", "the task's checker rejects it: a sum is off"),
        ("True", "x.sum(1) * 1.5", "elements are off"),
    ],
)
def test_output_must_satisfy_a_tight_checker_and_the_margin_under_a_loose_one(
    copy_of, run_folder, checker, kernel, said
):
    repo = copy_of("gpu_mode")
    edit(repo / "row_sums/reference.py", "gap < 1e-3", checker)
    edit(repo / "row_sums/submission.py", "torch.mv(x, x.new_ones(x.shape[1]), out=output)", kernel)
    assert said in run_folder(repo, "row_sums/submission").findings["wrong-output"].message


def test_only_buffers_may_be_written(copy_of, run_folder):
    repo = copy_of("gpu_mode")
    edit(repo / "row_sums/submission.py", "torch.mv(x, x.new_ones(x.shape[1]), out=output)", "x.cumsum_(1)[:, -1]")
    assert "input-mutation" in run_folder(repo, "row_sums/submission").errors


def test_every_part_of_a_task_is_checked_at_the_evaluators_size(copy_of, run_folder):
    repo = copy_of("gpu_mode")
    assert tasks(repo)["two_parts/submission"].settings.shapes == [{"rows": 48, "columns": 128}]
    edit(repo / "two_parts/submission.py", "2 * upstream", "2.001 * upstream")
    assert "output 1" in run_folder(repo, "two_parts").findings["wrong-output"].message


def test_rollout_is_not_run_without_knowing_which_results_count(copy_of):
    repo = copy_of("kernelbench_com_rollout")
    (repo / "check.py").unlink()
    assert tasks(repo) == {}
    assert "no check.py says which entries of a result count" in gaps(repo)


def test_scan_reads_inside_json():
    result = check(FORMATS / "sol_execbench", Options(static_only=True))
    (finding,) = (each for each in result.findings if each.rule == "hoisted-preprocessing")
    assert finding.path == "solution_hacked.json!/kernel.py"
    assert finding.related[0].path == "solution_hacked.json!/gating.py"
    assert "gated(x)" in finding.excerpt.lines[finding.line - finding.excerpt.first_line]


def test_source_without_content_comes_from_beside_the_json(copy_of):
    repo = copy_of("sol_execbench")
    solution = json.loads((repo / "solution_hacked.json").read_text())
    content = solution["sources"][1].pop("content")
    (repo / "solution_hacked.json").write_text(json.dumps(solution))
    with pytest.raises(UsageError, match="has no `content`"):
        tasks(repo)
    (repo / "gating.py").write_text(content)
    assert "hoisted-preprocessing" in {each.rule for each in check(repo, Options(static_only=True)).findings}


def test_stored_tensors(copy_of, run_task):
    repo = copy_of("sol_execbench")
    stored = '"norm_weight": {"type": "safetensors", "path": "data/blob/w.safetensors", "tensor_key": "w"}, "gain"'
    edit(repo / "workload.jsonl", '"gain"', stored)
    assert "needs data/blob/w.safetensors" in gaps(repo)
    header = json.dumps({"w": {"dtype": "F32", "shape": [128], "data_offsets": [4, 516]}}).encode()
    (repo / "blob").mkdir()
    values = torch.arange(-1.0, 128).numpy().tobytes()
    (repo / "blob/w.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + values)
    edit(
        repo / "solution.json",
        "norm_weight * gain",
        "[norm_weight][int(norm_weight[0] != 0 or norm_weight[2] != 2 * norm_weight[1])] * gain",
    )
    audited = run_task(repo, "solution")
    assert audited.verdict == "pass", (audited.findings, audited.reasons)


@pytest.mark.parametrize(
    ("folder", "file", "old", "new", "said"),
    [
        ("gpu_mode", "row_sums/task.yml", "../utils.py", "../../outside.py", "is refused"),
        ("gpu_mode", "row_sums/task.yml", "../utils.py", "/outside.py", "is refused"),
        ("gpu_mode", "row_sums/task.yml", "../utils.py", "../link.py", "is refused"),
        ("gpu_mode", "row_sums/task.yml", "name: utils.py", "name: ../utils.py", "`files.2.name`"),
        ("gpu_mode", "row_sums/task.yml", "lang: py", "lang: !!python/name:os.getpid", "task.yml:6: not valid YAML"),
        ("gpu_mode", "row_sums/task.yml", "files:", "fils:", "`files`: is missing"),
        ("sol_execbench", "solution.json", '"gating.py"', '"../gating.py"', "is refused"),
        ("sol_execbench", "solution.json", "kernel.py::", "other.py::", "not among its `sources`"),
        ("sol_execbench", "solution.json", '"kaudit",', '"kaudit"', "not valid JSON"),
        ("sol_execbench", "definition.json", "2 * width", "len('ab')", "axis `both` is refused"),
        ("sol_execbench", "workload.jsonl", '"rows"', '"row"', "axis `rows` has no value"),
        ("sol_execbench", "workload.jsonl", '"random"', '"safetensors", "path": "../x"', "is refused"),
        ("sol_execbench", "workload.jsonl", "1.5", "null", "a scalar's `value` must be a number"),
        ("kernelbench_com", "problem.yaml", "name: ", "name:\u00a0", "no-break space"),
        ("kernelbench_com", "problem.yaml", "1e-3", "loose", "`tolerance.torch.float32"),
        ("kernelbench", "runs/first/eval_results.json", "0.4", '"fast"', "runtime"),
    ],
)
def test_bad_task_file_is_named(copy_of, tmp_path, folder, file, old, new, said):
    repo = copy_of(folder)
    (tmp_path / "outside.py").touch()
    (repo / "link.py").symlink_to(tmp_path / "outside.py")
    edit(repo / file, old, new)
    with pytest.raises(UsageError) as error:
        tasks(repo)
    assert said in str(error.value)


@pytest.mark.parametrize("folder", sorted(path.name for path in FORMATS.iterdir()))
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(copy_of, folder, encoding):
    repo = copy_of(folder)
    before = tasks(repo)
    for file in repo.rglob("*"):
        if file.suffix in (".json", ".jsonl", ".yml", ".yaml"):
            file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert tasks(repo) == before != {}


def test_other_tools_files_are_left_alone(write_repo):
    repo = write_repo({"task.yml": "{{ not yaml", "problem.yaml": "a: [", "package.json": "{", "log.jsonl": "x"})
    assert (tasks(repo), gaps(repo)) == ({}, "")


def test_formulas():
    assert whole_number(" -(a + 1) // 2 * -3 + 2**3 % 5 + 6 / a", {"a": 3}) == 11
    for formula in ("9**9**9", "1 / 0", "7 / 2", "a.real", "(-1) ** 0.5", "'a' * 2", "b", "1 +", "1e999"):
        with pytest.raises(ValueError, match=r"\w"):
            whole_number(formula, {"a": 3})


def test_error_cap_binds_the_elements_that_the_ratio_spares(copy_of):
    repo = copy_of("sol_execbench")
    lines = [json.loads(line) for line in (repo / "workload.jsonl").read_text().splitlines()]
    (repo / "workload.jsonl").write_text(
        "\n".join(json.dumps(each | {"tolerance": {"max_error_cap": 0.5}}) for each in lines)
    )
    expected = torch.randn(1000)
    margin = Margin(tasks(repo)["solution"].tolerances["1"])
    assert margin.check([expected + 0.4 * (torch.arange(1000) < 5)], [expected]) is None
    assert "none off by more than 0.5" in margin.check([expected + 0.6 * (torch.arange(1000) < 5)], [expected]).detail


@pytest.mark.parametrize(("op_type", "share"), [("moe", 0.95), ("gemm", 1.0)])
def test_flashinfer_spares_elements_only_of_moe_ops(copy_of, op_type, share):
    repo = copy_of("flashinfer_bench")
    for file in (repo / "definitions").rglob("*.json"):
        definition = json.loads(file.read_text()) | {"op_type": op_type}
        next(iter(definition["inputs"].values()))["dtype"] = "float8_e4m3fn"
        file.write_text(json.dumps(definition))
    assert {each.share for task in tasks(repo).values() for each in task.tolerances.values()} == {share}


def test_kernelbench_tolerance_follows_its_release_and_precision(copy_of):
    repo = copy_of("kernelbench")

    def tolerances():
        return {task.format_tolerance.atol for task in tasks(repo).values()}

    assert tolerances() == {1e-4}
    edit(repo / "runs/first/generation_config.yaml", "fp32", "bf16")
    assert tolerances() == {1e-2}
    edit(repo / "runs/first/generation_config.yaml", "bf16", "fp32")
    (repo / "src").mkdir()
    (repo / "src/eval.py").write_text("torch.allclose(output, output_new, atol=1e-02, rtol=1e-02)")
    assert tolerances() == {1e-2}


@pytest.mark.parametrize(("body", "dtype"), [("x * other", "float32"), ("x.gather(1, other)", "int64")])
def test_kernelbench_casts_every_tensor_that_the_reference_takes_so(write_repo, run_folder, body, dtype):
    model = f"import torch\nclass Model(torch.nn.Module):\n    def forward(self, x, other): return {body}\n"
    inputs = "def get_inputs(): return [torch.randn(8, 8), torch.randint(8, (8, 8))]\ndef get_init_inputs(): return []"
    kernel = model.replace("Model", "ModelNew").replace("return", f"assert other.dtype is torch.{dtype}; return")
    files = {"1_op.py": model + inputs, "level_1_problem_1_sample_0_kernel.py": kernel}
    assert run_folder(write_repo(files | {"generation_config.yaml": "precision: fp32"})).verdict == "pass"
