"""Analyses many files on every core."""

import gc
import itertools
import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path

from kaudit.auditor.errors import UsageError
from kaudit.auditor.source.files import SourceTree
from kaudit.rules.analysis import analyse
from kaudit.rules.file_report import FileReport
from kaudit.rules.options import ScanOptions
from kaudit.rules.registry import all_rules

FILES_A_TASK = 4
FILES_A_FULL_COLLECTION = 200
RECURSION_LIMIT = 6000
_analysed = itertools.count(1)
_scan_of_worker: tuple[SourceTree, ScanOptions]


def analyse_all(tree: SourceTree, paths: Sequence[str], options: ScanOptions) -> dict[str, FileReport]:
    batches = [paths[start : start + FILES_A_TASK] for start in range(0, len(paths), FILES_A_TASK)]
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    workers = min(cores, len(batches) // 2)
    if workers < 2 or multiprocessing.current_process().daemon:
        return _analyse_batch(tree, paths, options)
    all_rules()
    # Forked, because a spawned worker imports the caller's script again, which may have no `__main__` guard.
    forking = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, forking, _start_worker, (tree.root, options)) as pool:
        futures = [pool.submit(_analyse_in_worker, batch) for batch in batches]
        try:
            return {path: report for future in futures for path, report in future.result().items()}
        except BrokenProcessPool as error:
            raise UsageError(
                f"A process that was reading {tree.root} was killed, perhaps for lack of memory."
            ) from error


def _start_worker(root: Path, options: ScanOptions) -> None:
    """The options name every candidate, so they are not sent with each batch."""
    global _scan_of_worker
    _scan_of_worker = SourceTree(root), options
    gc.freeze()


def _analyse_in_worker(paths: Sequence[str]) -> dict[str, FileReport]:
    tree, options = _scan_of_worker
    return _analyse_batch(tree, paths, options)


def _analyse_batch(tree: SourceTree, paths: Sequence[str], options: ScanOptions) -> dict[str, FileReport]:
    reports = {}
    with _room_to_work():
        for path in paths:
            reports[path] = analyse(tree, path, options)
            # What one file made is garbage all at once, and is cheapest to collect while it is still in cache.
            gc.collect(0 if next(_analysed) % FILES_A_FULL_COLLECTION else 2)
    return reports


@contextmanager
def _room_to_work() -> Iterator[None]:
    """Following code nests deeply, and the automatic collector would take a quarter of the time."""
    limit, was_collecting = sys.getrecursionlimit(), gc.isenabled()
    sys.setrecursionlimit(max(limit, RECURSION_LIMIT))
    gc.disable()
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
        if was_collecting:
            gc.enable()
