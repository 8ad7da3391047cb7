"""Audits a folder on a Ray cluster of two nodes, and ends one of them while it is auditing.

Run it in a network namespace of its own. It prints how many audits the lost node was running, and then the reasons for
two scores from the node that is left.
"""

import subprocess
import sys
import time
from pathlib import Path

from ray.cluster_utils import Cluster

from kaudit.auditor import Auditor, Options

# The sources move to a file system that only kaudit's own process can see.
_HIDDEN = 'mount -t tmpfs none "$1" && mv "$0"/* "$1" && cd "$1" && shift && exec "$@"'


def auditing_on(node):
    """The processes of that node which have a launcher as their child."""

    def children(pid):
        files = Path(f"/proc/{pid}/task").glob("*/children")
        return [child for file in files for child in file.read_text().split()]

    try:
        workers = children(node.all_processes["raylet"][0].process.pid)
        return [w for w in workers for c in children(w) if b"zygote" in Path(f"/proc/{c}/cmdline").read_bytes()]
    except OSError:
        return []


def main(folder, hidden, output):
    problem, *rollouts = (Path(folder, name).read_text() for name in ("problem.py", "k0_wrong.py", "k4_garbled.py"))
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    try:
        doomed = cluster.add_node(**node)
        check = [sys.executable, "-m", "kaudit.auditor.cli", "check", ".", "--quick", "--output", output]
        command = ["unshare", "--mount", "sh", "-c", _HIDDEN, folder, hidden, *check, "--ray", cluster.address]
        with subprocess.Popen(command, stdout=sys.stderr) as audit:
            results = Path(output, "results.jsonl")
            running = []
            while audit.poll() is None and not running:
                time.sleep(0.1)
                running = auditing_on(doomed) if results.exists() and results.stat().st_size else []
            cluster.remove_node(doomed, allow_graceful=False)
        with Auditor(Options(quick=True, ray=cluster.address)) as auditor:
            scores = dict(auditor.score_many(problem, rollouts))
        sys.stdout.write(f"{len(running)} {scores[0].reason} {scores[1].reason}\n")
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
