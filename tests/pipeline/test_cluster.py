import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from kaudit.auditor import Options, UsageError, check
from kaudit.auditor.pipeline import task_bundle
from kaudit.auditor.pipeline.cluster import shares
from kaudit.auditor.pipeline.report_folder import read_report

# Ray looks for its address and its cloud on the network. In a namespace of its own it reaches only itself.
ISOLATED = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
QUIET_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",
}


def test_ray_gives_the_local_verdicts_though_a_node_is_lost(candidates, tmp_path, few_samples):
    if not shutil.which("ip") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs network namespaces, and iproute2")
    folder = candidates("wrong", "segfault", "honest", "replay", "garbled", "lacking")
    local = check(folder, Options(quick=True))
    (tmp_path / "hidden").mkdir()
    script = Path(__file__).with_name("losing_a_node.py")
    with tempfile.TemporaryDirectory() as short:  # The paths of Ray's sockets must be short.
        done = subprocess.run(
            [*ISOLATED, sys.executable, script, folder, tmp_path / "hidden", tmp_path / "out"],
            env=os.environ | QUIET_RAY | {"RAY_TMPDIR": short, "HOME": short},
            capture_output=True,
            text=True,
            timeout=400,
        )
    assert done.stdout.split()[-3:] == ["1", "incorrect", "crashed"], done.stderr
    remote = read_report(tmp_path / "out")
    outcomes = [[(each.name, each.verdict, each.errors) for each in result.comparisons] for result in (local, remote)]
    assert outcomes[0] == outcomes[1], remote.not_checked
    assert remote.comparisons[2].device.endswith("1 core")
    assert len((tmp_path / "out" / "results.jsonl").read_text().splitlines()) == 6


@pytest.mark.parametrize(
    ("nodes", "options", "wanted"),
    [
        ([{"CPU": 96, "GPU": 8}, {"CPU": 16, "GPU": 8}, {"CPU": 4}], {}, (2, 1, 16)),
        ([{"CPU": 96, "GPU": 8}, {}], {"device": "cpu"}, (4, 0, 24)),
        ([{"CPU": 16}, {"CPU": 2}], {"ray_cores": 8}, (8, 0, 2)),
    ],
)
def test_each_audit_asks_for_a_whole_gpu_or_its_own_cores(nodes, options, wanted):
    ray = SimpleNamespace(nodes=lambda: [{"Alive": True, "Resources": each} for each in nodes])
    assert shares(ray, Options(ray="auto", **options)) == wanted
    with pytest.raises(UsageError, match="no node"):
        shares(ray, Options(ray="auto", ray_cores=1000))


def test_missing_cluster_and_missing_extra_are_named(candidates, monkeypatch):
    folder = candidates("honest")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UsageError, match="cannot join a cluster there"):
            check(folder, Options(ray=f"127.0.0.1:{closed.getsockname()[1]}"))
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UsageError, match=r"\[ray\]"):
        check(folder, Options(ray="auto"))


def test_parcel_keeps_modes_and_links_and_never_writes_through_one(candidates, tmp_path):
    folder, there = candidates("honest"), tmp_path / "there"
    (folder / "problem.py").chmod(0o755)
    (folder / "alias.py").symlink_to(folder / "problem.py")
    (folder / "away").symlink_to(tmp_path)
    task = SimpleNamespace(root=folder)
    task_bundle.unpack(task_bundle.pack(task, folder.iterdir()) | {"away/planted": task_bundle.File(b"", 0o644)}, there)
    assert (there / "alias.py").resolve() == there / "problem.py"
    assert os.access(there / "problem.py", os.X_OK)
    assert not (tmp_path / "planted").exists()
