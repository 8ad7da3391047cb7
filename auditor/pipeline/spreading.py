"""Spreads candidates over devices, each with a process of its own, or over a Ray cluster.

Threads would not do: a judge holds a clock, and another one in its process would delay it.
"""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from queue import SimpleQueue

from pydantic import TypeAdapter

from kaudit.auditor.errors import UsageError
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline import cluster
from kaudit.auditor.pipeline.scorer import Score, Scorer

_SERVE = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {__name__} import serve; serve()"
_MOST_IN_A_GROUP = 16


@dataclass(frozen=True)
class Request:
    task: str
    is_folder: bool
    config: str
    candidate: str
    number: int

    def scored_by(self, scorer: Scorer) -> Score:
        return scorer.score(Path(self.task) if self.is_folder else self.task, self.config, self.candidate, self.number)


class DevicePool:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._idle: SimpleQueue[str] = SimpleQueue()
        self._processes: dict[str, subprocess.Popen[str]] = {}
        for device in options.devices:
            self._idle.put(device)

    def scores(self, requests: Sequence[Request]) -> Iterator[tuple[int, Score]]:
        threads = ThreadPoolExecutor(len(self._options.devices))
        try:
            numbers = {threads.submit(self._score, request): request.number for request in requests}
            yield from ((numbers[done], done.result()) for done in as_completed(numbers))
        finally:
            threads.shutdown(cancel_futures=True)

    def _score(self, request: Request) -> Score:
        device = self._idle.get()
        try:
            process = self._processes.get(device)
            if process is None or process.poll() is not None:
                options = TypeAdapter(Options).dump_json(replace(self._options, device=device)).decode()
                command = [sys.executable, "-I", "-c", _SERVE, json.dumps([each for each in sys.path if each]), options]
                process = self._processes[device] = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
                )
            assert process.stdin and process.stdout
            print(json.dumps(asdict(request)), file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                raise RuntimeError(f"kaudit's process for {device} ended with code {process.wait()}")
        finally:
            self._idle.put(device)
        if isinstance(answer := json.loads(line), str):
            raise UsageError(answer)
        return TypeAdapter(Score).validate_python(answer)

    def close(self) -> None:
        while self._processes:
            self._processes.popitem()[1].communicate()


def serve() -> None:
    """One request in each line of stdin. Each answer is a score, or the text of a UsageError."""
    with closing(Scorer(TypeAdapter(Options).validate_json(sys.argv[2]))) as scorer:
        for line in sys.stdin:
            try:
                answer = TypeAdapter(Score).dump_python(Request(**json.loads(line)).scored_by(scorer), by_alias=True)
            except UsageError as error:
                answer = str(error)
            print(json.dumps(answer), flush=True)  # noqa: T201


def on_ray(requests: Sequence[Request], options: Options) -> Iterator[tuple[int, Score]]:
    with cluster.connected(options) as ray:
        cores, gpus, slots = cluster.shares(ray, options)
        remote = ray.remote(num_cpus=cores, num_gpus=gpus, max_retries=cluster.RETRIES)(_score_group)
        size = min(max(-(-len(requests) // slots), 1), _MOST_IN_A_GROUP)
        there = replace(options, ray=None, ray_cores=None)
        running = [
            remote.remote(requests[start : start + size], there, cores) for start in range(0, len(requests), size)
        ]
        try:
            while running:
                for stream in ray.wait(running)[0]:
                    if (result := next(stream, None)) is None:
                        running.remove(stream)
                    else:
                        yield ray.get(result)
        finally:
            for stream in running:
                ray.cancel(stream)


def _score_group(requests: Sequence[Request], options: Options, cores: int) -> Iterator[tuple[int, Score]]:
    from kaudit.auditor.devices.claims import free_cores

    with free_cores(cores) as claimed, closing(Scorer(options, claimed)) as scorer:
        yield from ((request.number, request.scored_by(scorer)) for request in requests)
