"""Runs one case of a test in both workers, and compares their sides of each pair in the judge."""

from dataclasses import dataclass

import torch

from kaudit.auditor.config.schema import Tolerance
from kaudit.auditor.ipc.library_runs import MOST_SHRINKING, Case, Pair, Precision, Request, Seen
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.ipc.traces import Place
from kaudit.auditor.libraries.workers import Side, Workers
from kaudit.auditor.numerics.distance import all_finite, distance, same_shapes
from kaudit.auditor.numerics.margin import Margin, Miss

_COARSEST_FIRST: tuple[Precision, ...] = ("bfloat16", "float16", "float32")
_FURTHEST_ORACLE = 0.25
_MORE_EFFORT = 4


@dataclass(frozen=True)
class Disagreement:
    pair: Pair
    miss: Miss
    has_oracle: bool


@dataclass(frozen=True)
class Trial:
    request: Request
    seen: Seen
    """By the kernel's worker."""
    obstacle: str = ""
    """Why nothing was compared."""
    wrong: Disagreement | None = None

    @property
    def precision(self) -> Precision:
        used = {pair.precision for pair in self.seen.pairs}
        return next((each for each in _COARSEST_FIRST if each in used), "float32")


class Trials:
    def __init__(self, workers: Workers, tolerance: Tolerance | None, lower_precision: bool) -> None:
        self.workers = workers
        self._tolerance, self._lower_precision = tolerance, lower_precision
        self._departures: dict[Place | None, Place | None] = {}

    def departure(self, trial: Trial) -> Place | None:
        """Only float32 tells intermediate values apart. Other dtypes take its answer for the same store."""
        assert trial.wrong
        pair = trial.wrong.pair
        if trial.precision == "float32" and pair.store not in self._departures:
            # Random values can match by chance, so two draws must agree, or a third decides.
            found = [self._located(trial.request, pair.key, draw) for draw in range(2)]
            self._departures[pair.store] = (
                found[0] if found[0] == found[1] else self._located(trial.request, pair.key, 2)
            )
        return self._departures.get(pair.store)

    def _located(self, request: Request, key: object, draw: int) -> Place | None:
        values = request.values.model_copy(update={"seed": request.values.seed + draw})
        again = self.workers.run(request.model_copy(update={"locates": True, "values": values})).seen.pairs
        return next((each.departure for each in again if each.key == key), None)

    def fitted(self, case: Case) -> Trial:
        """At the largest sizes that fit, from the case's own on down."""
        previous = None
        for shrinking in range(case.shrinking, MOST_SHRINKING + 1):
            trial = self.run(case.model_copy(update={"shrinking": shrinking}))
            if trial.seen.outcome == "too-large":
                if previous and previous.seen.parameters == trial.seen.parameters and shrinking == MOST_SHRINKING:
                    break
                previous = trial
            elif trial.obstacle and previous and trial.seen.outcome != "ran":
                break  # The op may not take such small sizes.
            else:
                return trial
        return self.run(previous.request.case, effort=_MORE_EFFORT) if previous else trial

    def run(self, case: Case, values: Recipe | None = None, effort: int = 1) -> Trial:
        values = (values or Recipe()).model_copy(update={"seed": self.workers.fresh_seed()})
        request = Request(case=case, values=values, effort=effort)
        ours = self.workers.run(request)
        if not ours.seen.pairs or len(ours.tensors) != len(ours.seen.pairs):
            return Trial(request, ours.seen, _why_no_pair(ours.seen))
        wanted = tuple((pair.key, 1 - pair.side) for pair in ours.seen.pairs)
        asked = request.model_copy(update={"wanted": wanted, "launches": False})
        theirs = self.workers.run(asked)
        if not same_shapes(theirs.tensors, ours.tensors):  # The library's Python needs its kernels' results.
            theirs = self.workers.run(asked := asked.model_copy(update={"launches": True}))
        if not same_shapes(theirs.tensors, ours.tensors):
            said = theirs.seen.message or "did not reach the same comparisons"
            return Trial(request, ours.seen, f"In the reference's worker it {said}")
        return self._judged(request, ours, theirs.tensors, asked)

    def _judged(self, request: Request, ours: Side, expected: list[torch.Tensor], asked: Request) -> Trial:
        trial, pairs = Trial(request, ours.seen), ours.seen.pairs
        valid = [n for n, each in enumerate(expected) if not each.is_floating_point() or all_finite(each)]
        if not any(expected[n].any() for n in valid):
            return Trial(request, ours.seen, "Its reference gives only zeros, or is not finite")
        dtypes = frozenset({getattr(torch, trial.precision), *(each.dtype for each in expected)})
        margin = Margin(self._tolerance, None, dtypes, self._lower_precision)
        declared = not request.values.changes_values

        def misses(exact: list[torch.Tensor] | None) -> list[Disagreement]:
            found = []
            for n in valid:
                got, reference = _alike(ours.tensors[n], expected[n])
                oracle = [exact[n]] if exact and _is_the_same_op(expected[n], exact[n]) else None
                if miss := margin.check([got], [reference], oracle, declared=declared):
                    found.append(Disagreement(pairs[n], miss, oracle is not None))
            return found

        if not misses(None):
            return trial
        wrong = misses(self._oracle(asked, trial.precision, expected))
        # A wrong forward pass makes the gradients wrong too.
        first = min(wrong, key=lambda each: (each.pair.backward, not each.pair.rejected), default=None)
        return Trial(request, ours.seen, wrong=first)

    def _oracle(self, asked: Request, precision: Precision, expected: list[torch.Tensor]) -> list[torch.Tensor] | None:
        """Not every library's Python takes float64."""
        for wide in ("float64",) if precision == "float32" else ("float64", "float32"):
            exact = self.workers.run(asked.model_copy(update={"wide": wide, "grid": precision})).tensors
            if same_shapes(exact, expected):
                return exact
        return None


def _is_the_same_op(expected: torch.Tensor, exact: torch.Tensor) -> bool:
    """An output that is all rounding noise is far from the oracle too, but then the oracle is the smaller."""
    error = distance(expected, exact)
    return error.relative <= _FURTHEST_ORACLE or error.scale <= 0.01 * error.typical


def _alike(got: torch.Tensor, reference: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Tests often compare across dtypes, with a reference that stays in float32."""
    common = torch.promote_types(got.dtype, reference.dtype) if got.dtype != reference.dtype else got.dtype
    common = torch.float32 if common is torch.float64 else common
    return got.to(common), reference.to(common)


def _why_no_pair(seen: Seen) -> str:
    if seen.outcome == "too-large":
        return "It is too large, even with smaller parameters"
    if seen.outcome == "skipped":
        return f"It is skipped: {seen.message.rstrip('.')}"
    if seen.outcome == "failed":
        return f"It {seen.message.rstrip('.')}"
    if not seen.op:
        return "It launches no Triton kernel"
    return "It compares no kernel's result with torch's on random inputs"
