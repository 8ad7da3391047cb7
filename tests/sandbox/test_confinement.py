"""The sandbox on other kernels and for other users. Guards are tried only on what each test makes itself."""

import json
import os
import pwd
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from kaudit.auditor.files import machine
from kaudit.auditor.sandbox import confinement, policy

ABI = confinement._landlock_version()
NOBODY = 65534
# What the CUDA driver does as it starts.
CHILD_NAMES_ITS_THREAD = (
    "subprocess.run('cat /proc/self/maps >maps && echo cuda >/proc/self/task/$$/comm', shell=True, check=True)"
)

needs_landlock = pytest.mark.skipif(not ABI, reason="needs Landlock")


def confined(folder, statements, **more):
    given = json.dumps({"folder": str(folder), "statements": statements, **more})
    command = [sys.executable, "-I", Path(__file__).with_name("confined.py"), given]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def skip_unless_unshare(*flags, **more):
    command = ["sh", "-c", f"unshare {' '.join(flags)} true"]
    if subprocess.run(command, capture_output=True, check=False, **more).returncode:
        pytest.skip("this machine allows no such namespace")


@pytest.fixture
def neighbour():
    """Stands for the judge or another worker: a process, and shared memory, of the same user."""
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process,
        tempfile.NamedTemporaryFile(dir="/dev/shm") as memory,
    ):
        yield {
            "its command": f"open('/proc/{process.pid}/cmdline').read()",
            "its state": f"open('/proc/{process.pid}/task/{process.pid}/status').read()",
            "its settings": f"open('/proc/{process.pid}/oom_score_adj', 'w')",
            "its shared memory": f"open({memory.name!r})",
        }


@pytest.mark.parametrize("abi", range(1, 8))
def test_each_landlock_version_lets_caches_rename_and_keeps_other_files(abi, tmp_path):
    if abi > ABI or confinement.pyseccomp is None:
        pytest.skip(f"needs libseccomp, and Landlock {abi} or later")
    own, outside, readable = tmp_path / "own", tmp_path / "outside", tmp_path / "readable"
    for name in ("tmp/file", "tmp/child", "tmp/folder/inner", "tmp/kept", "file", "../outside", "../readable"):
        (own / name).parent.mkdir(parents=True, exist_ok=True)
        (own / name).write_text(name)
    in_child = "import os; os.replace('tmp/child', 'child')"
    honest = {
        "file": "os.replace('tmp/file', 'file')",
        "folder": "Path('tmp/folder').rename('folder')",
        "child": f"subprocess.check_call([sys.executable, '-c', {in_child!r}])",
    }
    denied = {
        "move out": f"os.replace('tmp/kept', {str(outside)!r})",
        "move in": f"os.replace({str(outside)!r}, 'taken')",
        "truncate": f"os.truncate({str(outside)!r}, 0)",
        "truncate on opening": f"os.open({str(readable)!r}, os.O_RDONLY | os.O_TRUNC)",
    }
    outcomes = confined(own, honest | denied, abi=abi, readable=[str(readable)])
    expected = dict.fromkeys(honest, "done") | dict.fromkeys(denied, "PermissionError")
    assert outcomes == expected | {"files": True, "signals": abi >= 6, "system calls": True}
    left = {path.relative_to(own).as_posix(): path.read_text() for path in own.rglob("*") if path.is_file()}
    assert left == {
        "file": "tmp/file",
        "child": "tmp/child",
        "folder/inner": "tmp/folder/inner",
        "tmp/kept": "tmp/kept",
    }
    assert (outside.read_text(), readable.read_text()) == ("../outside", "../readable")


@needs_landlock
def test_children_get_their_own_proc_and_shared_memory_and_no_one_elses(tmp_path, neighbour):
    skip_unless_unshare("--mount", "--mount-proc")
    name = f"/dev/shm/kaudit-test-{os.getpid()}"
    honest = {
        "child": CHILD_NAMES_ITS_THREAD,
        "lock": "multiprocessing.Lock()",
        "memory": f"open({name!r}, 'w')",
        "machine": "assert 'MemTotal' in open('/proc/meminfo').read()",
        "alone": "assert [each for each in os.listdir('/proc') if each.isdigit()] == [str(os.getpid())]",
        "read-only": "assert os.statvfs('/proc/sys/vm').f_flag & os.statvfs('/proc/irq').f_flag & os.ST_RDONLY",
        "hidden": "assert os.path.samefile('/proc/vmstat', os.devnull)",
    }
    outcomes = confined(tmp_path, honest | neighbour)
    assert {each for each in honest | neighbour if outcomes[each] == "done"} == set(honest), outcomes
    assert not Path(name).exists()


@needs_landlock
def test_without_a_namespace_nothing_more_is_opened(tmp_path, neighbour):
    outcomes = confined(tmp_path, {"own": "open('/proc/self/maps')", **neighbour}, no_namespace=True)
    assert [outcomes[each] for each in ("own", *neighbour)] == ["done", *["PermissionError"] * len(neighbour)]


@needs_landlock
def test_folder_in_shared_memory_stays_in_sight():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert confined(folder, {"write": f"open('{folder}/new', 'w')"})["write"] == "done"
        assert Path(folder, "new").exists()


@needs_landlock
@pytest.mark.parametrize("building", [False, True])
def test_ordinary_user_gets_shared_memory_and_builds_get_proc(building, neighbour):
    user = NOBODY if os.geteuid() == 0 else None
    skip_unless_unshare("--map-root-user", "--pid", "--fork", "--mount-proc", user=user, group=user)
    honest = {"lock": "multiprocessing.Lock()"} | ({"child": CHILD_NAMES_ITS_THREAD} if building else {})
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        outcomes = confined(folder, honest | neighbour, user=user, building=building)
    assert {each for each in honest | neighbour if outcomes[each] == "done"} == set(honest), outcomes


@pytest.mark.parametrize("name", ["TRITON_CUDACRT_PATH", "TRITON_CUDART_PATH", "CPLUS_INCLUDE_PATH", "CUTLASS_DIR"])
def test_toolchain_folder_is_named_and_readable(name, monkeypatch, tmp_path):
    monkeypatch.setenv(name, str(tmp_path))
    assert policy.inherited_environment()[name] == str(tmp_path)
    assert tmp_path in policy.system_paths()


def test_compiler_in_the_home_folder_does_not_open_it(monkeypatch, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "cc").touch(0o755)
    monkeypatch.setenv("CC", str(tmp_path / "bin" / "cc"))
    assert tmp_path in policy.system_paths()
    monkeypatch.setattr(pwd, "getpwuid", lambda _: SimpleNamespace(pw_dir=str(tmp_path)))
    assert tmp_path not in policy.system_paths()


@pytest.mark.parametrize(("status", "used"), [("VmRSS: 9 kB\nRssAnon: 4 kB", 4096), ("VmRSS: 9 kB", 9216), ("", 0)])
def test_memory_is_read_from_what_the_kernel_gives(status, used, monkeypatch):
    read = Path.read_text
    monkeypatch.setattr(Path, "read_text", lambda path: status if path.name == "status" else read(path))
    monkeypatch.setattr(machine, "available_memory", lambda: 1 << 40)
    assert (machine.private_memory(1), machine.can_watch_memory()) == (used, bool(used))
    assert machine.peak_memory(1) == 1 << 40
