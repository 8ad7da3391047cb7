"""`--ray`: the same comparisons on a Ray cluster. Ray places them, and repeats those of a node that is lost."""

import logging
import socket
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kaudit.auditor.compare.harness import Harness, Retries
from kaudit.auditor.compare.records import Candidate, ComparisonRun, Progress, not_run
from kaudit.auditor.devices.names import names_a_gpu
from kaudit.auditor.errors import UsageError
from kaudit.auditor.ipc.failures import CannotCheck
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import task_bundle
from kaudit.auditor.pipeline.task_bundle import Bundle
from kaudit.auditor.sandbox.contents import needed_files

_MOST_IN_A_GROUP = 16
"""They share one start-up. A lost node's group is audited again from its start."""
_USUAL_CORES = 4
RETRIES = 3
_POLL_SECONDS = 5.0

Finished = tuple[Candidate, ComparisonRun, dict[str, Any]]
"""With the environment of the node."""


@dataclass
class _Group:
    common: Any
    """Ray's reference to the files that all have in common."""
    waiting: deque[tuple[Candidate, Bundle]]


def compare_all(
    candidates: Sequence[Candidate], options: Options, deadline: float, progress: Progress
) -> Iterator[Finished]:
    """In the order in which they finish. What has not finished by the deadline is left out."""
    with connected(options) as ray:
        cores, gpus, slots = shares(ray, options)
        audit = ray.remote(num_cpus=cores, num_gpus=gpus, max_retries=RETRIES)(_audit_group)
        there = replace(options, ray=None, ray_cores=None, output=None)
        size = min(max(len(candidates) // (2 * slots), 1), _MOST_IN_A_GROUP)
        groups = _groups(ray, candidates, options, size)
        running: dict[Any, _Group] = {}

        def submit(group: _Group) -> None:
            own = {name: item for _, bundle in group.waiting for name, item in bundle.items()}
            sent = [replace(each, task=replace(each.task, rivals=tuple(own), placed={})) for each, _ in group.waiting]
            ends_at = time.time() + deadline - time.monotonic()
            running[audit.remote(group.common, own, sent, there, cores, version("kaudit"), ends_at)] = group

        progress(f"auditing on the cluster, {slots} at a time")
        try:
            while time.monotonic() < deadline:
                # Only so many are sent ahead, so that memory does not grow with the number of candidates.
                while len(running) < 4 * slots and (group := next(groups, None)) is not None:
                    if isinstance(group, _Group):
                        submit(group)
                    else:
                        yield group
                if not running:
                    return
                for stream in ray.wait(list(running), timeout=_POLL_SECONDS)[0]:
                    left = running[stream]
                    try:
                        run, environment = ray.get(next(stream))
                    except ray.exceptions.RayError as error:
                        del running[stream]
                        if isinstance(cause := getattr(error, "cause", None), UsageError):
                            raise cause from None
                        if len(left.waiting) == 1:
                            yield left.waiting[0][0], not_run(left.waiting[0][0], _explain(error)), {}
                        else:  # One of them may be what ends its node's process, so each gets a try alone.
                            for each in left.waiting:
                                submit(_Group(left.common, deque([each])))
                        continue
                    candidate, _ = left.waiting.popleft()
                    if not left.waiting:
                        del running[stream]
                    yield candidate, run, environment
        finally:
            for stream in running:
                ray.cancel(stream)


def _groups(ray: Any, candidates: Iterable[Candidate], options: Options, size: int) -> Iterator[_Group | Finished]:
    group, last = None, None
    for candidate in candidates:
        task = candidate.task
        try:
            needed = needed_files(task, [options.output.resolve()] if options.output else [])
            own = task_bundle.pack(task, needed.own)
            if (kind := (task.definition, needed.trusted)) != last:
                common = ray.put(task_bundle.pack(task, needed.trusted) | task_bundle.placed_files(task))
        except (CannotCheck, OSError) as reason:
            yield candidate, not_run(candidate, f"Its files could not be sent: {reason}"), {}
            continue
        if group is not None and (kind != last or len(group.waiting) == size):
            yield group
            group = None
        group, last = group or _Group(common, deque()), kind
        group.waiting.append((candidate, own))
    if group is not None:
        yield group


def _audit_group(
    common: Bundle,
    own: Bundle,
    candidates: list[Candidate],
    options: Options,
    cores: int,
    wanted_version: str,
    ends_at: float,
) -> Iterator[tuple[ComparisonRun, dict[str, Any]]]:
    """On a node. Ray only counts cores, so the ones to use are claimed here."""
    from kaudit.auditor.devices.claims import free_cores

    if version("kaudit") != wanted_version:
        raise UsageError(f"--ray: a node has kaudit {version('kaudit')}; install {wanted_version} on every node")
    with (
        tempfile.TemporaryDirectory(prefix="kaudit-sources-") as folder,
        free_cores(cores) as claimed,
        Harness(options, claimed) as context,
    ):
        root = Path(folder).resolve()
        task_bundle.unpack(common | own, root)
        for candidate in candidates:
            try:
                # The nodes' clocks may differ, so the budget's end only limits retries.
                retries = Retries(seconds=ends_at - time.time())
                moved = replace(candidate, task=replace(candidate.task, root=root))
                run = context.compare(moved, lambda _: None, retries=retries)
                yield run, context.opened().environment()
            except CannotCheck as reason:
                yield not_run(candidate, f"On the node {socket.gethostname()}: {reason}"), {}


def shares(ray: Any, options: Options) -> tuple[int, int, int]:
    """The cores and GPUs of one audit, and how many audits the cluster holds."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    with_gpus = [node for node in nodes if node.get("GPU")]
    on_gpu = names_a_gpu(options.device) or (options.device == "auto" and bool(with_gpus))
    if not (usable := with_gpus if on_gpu else nodes):
        raise UsageError(f"--ray {options.ray}: no node of the cluster offers a {'GPU' if on_gpu else 'CPU'}")
    each_has = (int(node["CPU"] / (node["GPU"] if on_gpu else 1)) for node in usable)
    cores = options.ray_cores or max(min(_USUAL_CORES, *each_has), 1)
    slots = sum(int(min(node["CPU"] // cores, node["GPU"] if on_gpu else node["CPU"])) for node in usable)
    if not slots:
        raise UsageError(f"--ray-cores {cores}: no node of the cluster has so many")
    return cores, int(on_gpu), slots


@contextmanager
def connected(options: Options) -> Iterator[Any]:
    try:
        import ray
    except ImportError:
        raise UsageError("--ray needs Ray. Install kaudit with its extra: pip install '.[ray]'") from None
    if ray.is_initialized():
        yield ray
        return
    address = str(options.ray)
    if "://" in address:
        raise UsageError(f"--ray {address}: Ray Client cannot stream results. Run kaudit on a node, with --ray auto")
    try:
        if address != "auto":  # Ray itself would go on trying for minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        cause = "give it as HOST:PORT, or as auto" if isinstance(error, ValueError) else str(error).partition("\n")[0]
        raise UsageError(f"--ray {address}: cannot join a cluster there: {cause}") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _explain(error: Exception) -> str:
    said = str(error).strip().splitlines()
    return f"The cluster could not run it: {said[-1][:300] if said else type(error).__name__}"
