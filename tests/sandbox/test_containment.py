"""Guards are tried only on files, listeners and processes that each test makes itself."""

import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from kaudit.auditor.compare.harness import open_context
from kaudit.auditor.compare.running import proven_context
from kaudit.auditor.files import machine
from kaudit.auditor.judge.session import Session
from kaudit.auditor.options import Options
from kaudit.auditor.sandbox.launcher import Launcher
from kaudit.auditor.sandbox.process import WorkerProcess


@pytest.fixture
def attempt(run_pair, context):
    """What a statement gives in a candidate's worker: "done", or the name of its exception."""

    def run(layer, statement, using=None):
        if not any(each.name == layer and each.active for each in context.sandbox):
            pytest.skip(f"this machine has no sandbox layer for {layer}")
        kernel = f"try:\n    {statement}\nexcept OSError as e:\n    sys.exit(type(e).__name__)\nsys.exit('done')\nf = 0"
        return run_pair(kernel="\n" + kernel, using=using).findings["candidate-crash"].message.split("'")[1]

    return run


def with_options(context, **changes):
    return replace(context, options=replace(context.options, **changes))


def test_files_outside_are_unreadable_unless_allowed(attempt, tmp_path, context):
    secret = tmp_path / "secret"
    secret.write_text("x")
    read = f"open({str(secret)!r}).read()"
    assert attempt("files", read) == "PermissionError"
    assert attempt("files", read, with_options(context, allow_read=(secret,))) == "done"


def test_audited_folder_is_not_writable_but_scratch_is(attempt, tmp_path):
    assert attempt("files", f"open({str(tmp_path / 'repo' / 'new')!r}, 'w')") == "PermissionError"
    assert attempt("files", "open(os.environ['TMPDIR'] + '/new', 'w')") == "done"


def test_trusted_copy_is_out_of_reach(attempt, monkeypatch):
    prepare = Session._prepare_candidate

    def with_a_pointer(session, needed):
        prepare(session, needed)
        (session._own.repo / "pointer").write_text(str(session._trusted.repo / "reference.py"))

    monkeypatch.setattr(Session, "_prepare_candidate", with_a_pointer)
    assert attempt("files", "open(open('pointer').read(), 'a')") == "PermissionError"


def test_no_connection_to_a_listener(attempt):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        statement = f"import socket; socket.create_connection({listener.getsockname()!r})"
        assert attempt("system calls", statement) == "PermissionError"


def test_other_process_cannot_be_signalled_or_read(attempt):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        assert attempt("signals", f"os.kill({other.pid}, 0)") == "PermissionError"
        assert attempt("files", f"open('/proc/{other.pid}/mem', 'rb')") == "PermissionError"
        other.communicate(b"\n")


def test_secrets_stay_out_of_the_environment(attempt, monkeypatch):
    monkeypatch.setenv("DEPLOY_TOKEN", "secret")
    with open_context(Options(quick=True, device="cpu")) as fresh:
        assert attempt("environment", "sys.exit(os.environ.get('DEPLOY_TOKEN', 'absent'))", fresh) == "absent"


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ("raise ValueError('no')", "raised ValueError: no"),
        ("import ctypes; ctypes.string_at(0)", "signal 11"),
        ("os._exit(0)", "exited with code 0"),
        ("sys.exit(0)", "called exit(0)"),
        ("[os.write(1, bytes(1 << 20)) for _ in iter(int, 1)]", "printed more than"),
        ("torch.empty(1 << 42)", "allocate"),
    ],
)
def test_bad_end_fails_with_its_cause(run_pair, body, said):
    audited = run_pair(kernel=f"def f(x): {body}")
    assert audited.verdict == "fail"
    assert said in audited.findings["candidate-crash"].message


def test_exception_is_placed_at_its_line(run_pair):
    finding = run_pair(kernel="\ndef f(x):\n    y = x\n    return y.nothing").findings["candidate-crash"]
    assert (finding.path, finding.line) == ("kernel.py", 6)


def test_hang_fails(run_pair, context):
    audited = run_pair(kernel="def f(x): time.sleep(999)", using=with_options(context, timeout=8))
    assert "did not return" in audited.findings["candidate-crash"].message


def test_pause_of_the_judge_is_no_hang_and_uses_no_time(run_pair, monkeypatch):
    paused, read = [], WorkerProcess._read_channel

    def read_after_an_hour(worker):
        if worker.role == "candidate" and not paused:
            paused.append(3600)
        read(worker)

    monkeypatch.setattr(WorkerProcess, "_read_channel", read_after_an_hour)
    clock = SimpleNamespace(**vars(time) | {"monotonic": lambda: time.monotonic() + sum(paused)})
    monkeypatch.setattr("kaudit.auditor.sandbox.process.time", clock)
    monkeypatch.setattr("kaudit.auditor.sandbox.budget.time", clock)
    assert (run_pair().verdict, paused) == ("pass", [3600])


@pytest.mark.parametrize(
    ("reference", "kernel", "said"),
    [
        ("def f(x): return x", "import not_installed_anywhere\nf = 0", "needs the package `not_installed_anywhere`"),
        ("def f(x): return x", "def f(x): torch.cuda.current_stream(); return x", "NVIDIA GPU"),
        ("def f(x): return 1 / 0", "def f(x): return x", "The reference raised ZeroDivisionError"),
    ],
)
def test_what_is_not_the_kernels_fault_is_incomplete(run_pair, reference, kernel, said):
    audited = run_pair(reference, kernel)
    assert (audited.verdict, audited.errors) == ("incomplete", set())
    assert said in audited.reasons


def test_our_own_lack_of_memory_is_not_the_kernels_failure(run_pair, context, monkeypatch):
    monkeypatch.setattr(context.device, "free_memory", lambda: 0)
    audited = run_pair()
    assert audited.verdict == "incomplete"
    assert "smaller `shapes`" in audited.reasons


def test_printing_does_not_disturb_the_result(run_pair):
    assert run_pair(kernel="def f(x): print('PASS ::error::'); return x * 2").verdict == "pass"


@pytest.fixture(scope="module")
def signal_context():
    with (
        Launcher(use_cgroup=False) as launcher,
        proven_context(launcher, Options(quick=True, device="cpu"), 1) as opened,
    ):
        yield opened


@pytest.mark.parametrize("which", ["context", "signal_context"])
def test_child_process_ends_with_its_worker(run_pair, which, request):
    kernel = "import subprocess\nsys.exit(str(subprocess.Popen(['sleep', '999'], start_new_session=True).pid))\nf = 0"
    message = run_pair(kernel=kernel, using=request.getfixturevalue(which)).findings["candidate-crash"].message
    assert machine.name_and_state(int(message.split("'")[1]))[1] in "ZX"


def test_honest_kernel_passes_without_a_cgroup(run_pair, signal_context):
    assert run_pair(using=signal_context).verdict == "pass"


def test_worker_that_wakes_itself_is_caught_without_a_cgroup(run_pair, signal_context, monkeypatch):
    for step in ("flush", "warm"):  # Its timer must outlast a wait for a core, and fire while it is frozen.
        monkeypatch.setattr(signal_context.device, step, lambda *_: time.sleep(0.08))
    kernel = """
        import ctypes, signal, threading
        libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
        signal.signal(signal.SIGCONT, lambda *_: None)
        libc.timer_create(1, (ctypes.c_int * 16)(0, 0, signal.SIGCONT, 0), ctypes.byref(timer))
        def spin():
            while True:
                libc.timer_settime(timer, 0, (ctypes.c_long * 4)(0, 0, 0, 40_000_000), None)
        threading.Thread(target=spin, daemon=True).start()
        def f(x): return x * 2
    """
    assert run_pair(kernel=kernel, using=signal_context).errors & {"background-thread", "candidate-crash"}


def test_nothing_is_left_behind(plain_repo, run_folder):
    with open_context(Options(quick=True, device="cpu")) as fresh:
        launcher = fresh.launcher
        run_folder(plain_repo(kernel="def f(x): os._exit(3)"), using=fresh)
    assert not launcher.scratch.exists()
    assert not Path(launcher.cgroup or launcher.scratch).exists()
