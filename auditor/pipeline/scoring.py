"""`Auditor`: turns the source of candidates into rewards, on one device, on several, or on a Ray cluster."""

import os
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Self

from kaudit.auditor.config.cards import find_card
from kaudit.auditor.errors import UsageError
from kaudit.auditor.files.reading import read_text
from kaudit.auditor.options import Options
from kaudit.auditor.pipeline.answers import code_in
from kaudit.auditor.pipeline.scorer import Score, Scorer
from kaudit.auditor.pipeline.spreading import DevicePool, Request, on_ray

_HONOURED = {"device", "seed", "timeout", "quick", "use_cache", "require_sandbox", "allow_read", "only", "target_gpu"}
_HONOURED |= {"backward", "scaling", "scripts", "ray", "ray_cores"}


class Auditor:
    """Until it is closed, it keeps the harness and the last task's workers running."""

    def __init__(self, options: Options | None = None) -> None:
        options = options or Options()
        unused = [f.name for f in fields(options) if f.name not in _HONOURED and getattr(options, f.name) != f.default]
        if unused:
            raise UsageError(f"An Auditor takes no `{unused[0]}`")
        # Nothing is cached, so that no candidate can leave the disk full for the control.
        self._options = replace(options, scaling=False, use_cache=False, target_gpu=find_card(options.target_gpu).name)
        self._scorer = Scorer(self._options)
        self._pool = DevicePool(self._options) if len(options.devices) > 1 else None
        self._lock = threading.Lock()
        self._scored = 0

    def score(self, task: str | os.PathLike[str], candidate: str, *, config: str = "") -> Score:
        """`task` is a problem's source, or the `Path` of its file or folder. A fault of the task raises UsageError.

        Source becomes `reference.py` and `candidate.py`, beside a `kaudit.toml` that holds `config`.
        """
        ((_, score),) = self.score_many(task, [candidate], config=config)
        return score

    def score_many(
        self, task: str | os.PathLike[str], candidates: Iterable[str], *, config: str = ""
    ) -> Iterator[tuple[int, Score]]:
        """Yields each candidate's position and score as soon as that is known. Identical source is audited once."""
        if isinstance(candidates, str):
            raise UsageError("score_many takes a list of candidates. For one, use score")
        is_folder = not isinstance(task, str) and Path(task).is_dir()
        text = task if isinstance(task, str) else str(Path(task).resolve()) if is_folder else read_text(Path(task))
        positions: dict[str, list[int]] = defaultdict(list)
        for position, candidate in enumerate(candidates):
            positions[code_in(candidate)].append(position)
        with self._lock:
            # Seeds follow from the number, and no two candidates may see the same inputs.
            numbered = dict(enumerate(positions, self._scored + 1))
            self._scored += len(numbered)
        requests = [Request(text, is_folder, config, source, number) for number, source in numbered.items()]
        return (
            (position, score) for number, score in self._scores(requests) for position in positions[numbered[number]]
        )

    def _scores(self, requests: list[Request]) -> Iterator[tuple[int, Score]]:
        if self._options.ray:
            yield from on_ray(requests, self._options)
        elif self._pool:
            yield from self._pool.scores(requests)
        else:
            for request in requests:
                with self._lock:
                    score = request.scored_by(self._scorer)
                yield request.number, score

    def close(self) -> None:
        with self._lock:
            self._scorer.close()
            if self._pool:
                self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
