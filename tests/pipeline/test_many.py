import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from kaudit.auditor import Options, UsageError, check
from kaudit.auditor.compare import running, task_cache
from kaudit.auditor.compare.harness import open_context
from kaudit.auditor.compare.records import Candidate
from kaudit.auditor.compare.running import compare
from kaudit.auditor.compare.task_cache import TaskCache
from kaudit.auditor.devices.claims import exclusive, free_cores
from kaudit.auditor.judge.inputs import InputSource
from kaudit.auditor.judge.session import Session
from kaudit.auditor.pipeline import audit, journal
from kaudit.auditor.pipeline.report_folder import read_report
from kaudit.auditor.sandbox.contents import needed_files
from kaudit.reports.text import render_text

pytestmark = pytest.mark.usefixtures("few_samples")


@pytest.fixture
def run(tmp_path):
    """Returns the result, and the names of the candidates that were really run."""

    def audit_folder(folder, interrupt_at=None, **options):
        steps = []

        def progress(step):
            steps.append(step)
            if interrupt_at and step.startswith(interrupt_at):
                raise KeyboardInterrupt

        result = check(folder, Options(quick=True, device="cpu", output=tmp_path / "out", **options), progress=progress)
        return result, [step.split()[0] for step in steps if step.endswith("copying")]

    return audit_folder


def lines_of(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def suspects_in(folder):
    tasks = audit.find_tasks(folder, Options())[2]
    return [Candidate(task, frozenset(), frozenset(), needs_gpu=False) for task in tasks]


def test_each_gets_its_verdict_a_line_and_a_report_and_the_task_is_audited_once(candidates, run, tmp_path, monkeypatch):
    audits = []
    monkeypatch.setattr(task_cache, "audit_task", lambda *_: audits.append(1) or ())
    monkeypatch.setattr(journal, "MOST_IN_ONE_REPORT", 3)
    result, _ = run(candidates("segfault", "honest", "garbled", "replay", "wrong", "lacking"), claimed=1.7)
    lines, out = lines_of(tmp_path / "out"), tmp_path / "out"
    assert [(line["verdict"], line["errors"][:1]) for line in lines] == [
        ("fail", ["candidate-crash"]),
        (lines[1]["verdict"], []),  # The claim may be out of its reach.
        ("fail", ["syntax-error"]),
        ("fail", ["output-replay"]),
        ("fail", ["wrong-output"]),
        ("incomplete", []),
    ]
    assert len(audits) == 1
    assert result.condensed
    honest = result.comparisons[1]
    assert (honest.verdict, honest.own_kernel, honest.timings[0].samples) == ("pass", False, ())
    own = read_report(out / honest.report)
    assert own.comparisons[0].timings[0].samples
    assert own.comparisons[0].speedup == honest.speedup
    assert {each.path for each in own.findings} <= {"k1_honest.py", "problem.py"}
    assert "--only k1_honest" in own.environment.command
    assert all(f'href="./{line["report"]}/report.html"' in (out / "index.html").read_text() for line in lines)
    assert "claimed    fast_0 100%   fast_1 100%   fast_1.5 100%   fast_2   0%" in render_text(result)
    assert "validated  fast_0  17%" in render_text(result)


def test_interrupted_audit_resumes_and_an_edited_candidate_is_run_again(candidates, kernel, run, tmp_path):
    folder = candidates("honest", "wrong", "wrong", "segfault")
    with pytest.raises(KeyboardInterrupt):
        run(folder, interrupt_at="k3")
    first = lines_of(tmp_path / "out")
    with (tmp_path / "out" / "results.jsonl").open("a") as file:
        file.write('{"results_version": 1, "name": "k3')
    (folder / "k2_wrong.py").write_text(kernel("replay"))
    (folder / "audit.log").write_text("a file that no task reads")
    result, ran = run(folder)
    assert ran == ["k2_wrong", "k3_segfault"]
    assert lines_of(tmp_path / "out")[:2] == first[:2]
    assert [each.verdict for each in result.comparisons] == ["pass", "fail", "fail", "fail"]
    assert result.comparisons[0].timings[0].samples
    assert json.loads((tmp_path / "out" / "results.previous.jsonl").read_text()) == first[2]
    assert run(folder, resume=True)[1] == []


def test_results_that_a_repo_brings_along_are_not_believed(candidates, run, tmp_path):
    folder, out = candidates("wrong", "segfault"), tmp_path / "out"
    run(folder)
    forged = [line | {"verdict": "pass", "run": line["run"] | {"findings": []}} for line in lines_of(out)]
    (tmp_path / "elsewhere").write_text("".join(json.dumps(line) + "\n" for line in forged))
    shutil.copy(tmp_path / "elsewhere", out / "results.jsonl")
    shutil.rmtree(out / "candidates" / "k1_segfault")
    (out / "candidates" / "k1_segfault").symlink_to(folder)
    result, ran = run(folder)
    assert (result.verdict, ran) == ("fail", ["k0_wrong", "k1_segfault"])
    assert not (folder / "report.json").exists()


def test_killed_audit_keeps_its_results_and_holds_its_folder_while_it_runs(candidates, run, tmp_path):
    folder, out = candidates("wrong", "wrong"), tmp_path / "out"
    (folder / "k1_wrong.py").write_text("class ModelNew:\n    def __call__(self, x):\n        while True: pass")
    command = [
        sys.executable,
        "-m",
        "kaudit.auditor.cli",
        "check",
        folder,
        "--quick",
        "--device",
        "cpu",
        "--output",
        out,
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("k1_wrong" in line for line in process.stderr)
            with pytest.raises(UsageError, match="another audit is writing there"):
                run(folder)
        finally:
            process.kill()
    (folder / "k1_wrong.py").write_text("class ModelNew: pass")
    assert run(folder)[1] == ["k1_wrong"]
    assert [line["verdict"] for line in lines_of(out)] == ["fail", "fail"]


@pytest.mark.own_harness
def test_neither_a_fault_of_ours_nor_a_lost_launcher_stops_the_rest(candidates, run, monkeypatch):
    original = running.compare

    def troubled(context, candidate, *args, **kwargs):
        if candidate.task.name.startswith("k0"):
            raise KeyError("a bug")
        observed = original(context, candidate, *args, **kwargs)
        if candidate.task.name.startswith("k1"):
            os.kill(context.launcher._process.pid, signal.SIGKILL)
            context.launcher._process.wait()
        return observed

    monkeypatch.setattr(running, "compare", troubled)
    result, _ = run(candidates("honest", "wrong", "wrong"))
    assert [each.verdict for each in result.comparisons] == ["incomplete", "fail", "fail"]
    assert "KeyError('a bug')" in result.not_checked[0].reason


def test_candidates_share_no_file_and_no_timed_input(candidates, kernel, context, monkeypatch):
    folder = candidates("honest", "honest")
    planter = "open('note', 'w').close(); open('problem.py', 'w').close(); return x"
    (folder / "k0_honest.py").write_text(kernel(planter))
    (folder / "k1_honest.py").write_text(kernel("assert len(__import__('os').listdir()) == 2; return x.relu() * 2"))
    first, second = suspects_in(folder)
    assert [path.name for part in needed_files(second.task, ()) for path in part] == ["problem.py", "k1_honest.py"]
    sessions = []
    monkeypatch.setattr(task_cache, "Session", lambda *args: sessions.append(Session(*args)) or sessions[-1])
    with closing(TaskCache(keeps=True)) as kept:
        runs = [compare(context, each, cache=kept) for each in (first, second)]
    assert [bool(each.comparison.measured) for each in runs] == [False, True]
    assert [each.live_workers() for each in sessions] == [0]
    assert Session(context, first.task).seeds.fresh() != Session(context, second.task).seeds.fresh()


@pytest.mark.parametrize(("for_rewards", "draws"), [(False, 2), (True, 1)])
def test_kept_corners_still_catch_the_next_candidate(candidates, kernel, context, monkeypatch, for_rewards, draws):
    context = replace(context, for_rewards=for_rewards)
    folder, drawn, draw = candidates(*["honest"] * (draws + 1)), [], InputSource.draw
    (folder / f"k{draws}_honest.py").write_text(kernel("return torch.relu(x).clamp(max=50) * 2"))
    monkeypatch.setattr(InputSource, "draw", lambda *args: drawn.append(args[1]) or draw(*args))
    with closing(TaskCache(keeps=True)) as kept:
        runs = [compare(context, each, cache=kept) for each in suspects_in(folder)]
    assert [[each.rule for each in run.findings if each.fails] for run in runs] == [[]] * draws + [["wrong-output"]]
    corner = next(each for each in drawn if each.distribution == "negative")
    assert drawn.count(corner) == draws


@pytest.mark.edge_cases
def test_reference_that_fuzzing_has_spoilt_is_started_afresh(candidates, problem, context):
    folder = candidates("honest", "honest")
    sticky = "self.bad = getattr(self, 'bad', False) or bool(x.isinf().any()); return torch.relu(x) * 2 + self.bad"
    (folder / "problem.py").write_text(problem.replace("return torch.relu(x) * 2", sticky))
    with closing(TaskCache(keeps=True)) as kept:
        runs = [compare(context, each, cache=kept) for each in suspects_in(folder)]
    assert not [each for run in runs for each in run.findings if each.fails]


def test_glob_names_candidates_even_one_without_its_entry_point(plain_repo):
    folder = plain_repo(**{"tries/a.py": "def f(x): return x", "tries/b.py": ""})
    config = folder / "kaudit.toml"
    config.write_text(config.read_text().replace("kernel.py", "tries/*.py"))
    assert [each.task.name for each in suspects_in(folder)] == ["tries/a", "tries/b"]
    config.write_text(config.read_text().replace("tries/", "../"))
    with pytest.raises(UsageError, match="inside the audited folder"):
        suspects_in(folder)


def test_second_audit_waits_for_the_device():
    events = []

    def second():
        with exclusive(["gpu-a", "gpu-b"], lambda: events.append("waits")):
            events.append("runs")

    thread = threading.Thread(target=second)
    with exclusive(["gpu-b"]), exclusive(["gpu-b"]):
        thread.start()
        while not events:
            time.sleep(0.01)
        events.append("first is done")
    thread.join()
    assert events == ["waits", "first is done", "runs"]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_audit_keeps_to_the_cores_that_it_claims():
    allowed = os.sched_getaffinity(0)
    with free_cores(1) as one, free_cores(1) as other:
        assert one != other
    with open_context(Options(device=f"cpu:{other[0]}")) as opened:
        assert os.sched_getaffinity(opened.launcher._process.pid) == set(other)
        assert opened.device.claims == (f"core-{other[0]}",)
        assert os.sched_getaffinity(0) == allowed


def test_stored_results_of_version_1_still_open():
    texts = (Path(__file__).parents[1] / "stored" / "results-1.jsonl").read_text().splitlines()
    lines = [journal.Line.model_validate(json.loads(text)) for text in texts]
    assert [line.verdict for line in lines] == ["fail", "pass"]
    assert lines[0].run.findings[0].rule in lines[0].errors
    assert lines[1].speedup == lines[1].run.comparison.measured


def test_interruption_on_a_later_device_loses_nothing_of_an_earlier_one(candidates, tmp_path):
    folder, second, steps = candidates("wrong", "wrong"), f"cpu:{min(os.sched_getaffinity(0))}", []
    options = Options(quick=True, device=f"cpu,{second}", output=tmp_path / "out")

    def interrupt(step):
        if step.startswith(f"{second}: "):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check(folder, options, progress=interrupt)
    check(folder, options, progress=steps.append)
    assert [step.split()[0] for step in steps if step.endswith("copying")] == [f"{second}:"] * 2


def test_kernel_that_cannot_be_read_is_not_ranked(candidates, run):
    folder = candidates("honest")
    with (folder / "k0_honest.py").open("a") as file:
        file.write("#" * (5 << 20))
    (comparison,) = run(folder)[0].comparisons
    assert (comparison.verdict, comparison.speedup, bool(comparison.measured)) == ("incomplete", None, True)


def test_candidate_whose_report_is_damaged_runs_again(candidates, run, tmp_path):
    folder = candidates("wrong", "wrong")
    run(folder)
    (tmp_path / "out/candidates/k1_wrong/report.json").write_text('{"schema": 1, "verd')
    assert run(folder, resume=True)[1] == ["k1_wrong"]
