"""The trusted side of one shape: inputs, reference, oracle, and the verdict on a run's outputs."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar, cast

import torch

from kaudit.auditor.ipc.failures import CannotCheck, Outcome, WorkerFailure
from kaudit.auditor.ipc.layout import aligned, dtype_name
from kaudit.auditor.ipc.messages import Op
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.judge.arm import Arm, Run, RunOptions
from kaudit.auditor.judge.batch import Batch, Outputs
from kaudit.auditor.judge.own_checker import OwnChecker
from kaudit.auditor.judge.session import Session
from kaudit.auditor.numerics.distance import (
    all_finite,
    as_real,
    bits_of,
    distance,
    gap,
    same_bits,
    same_shapes,
    worst_distance,
)
from kaudit.auditor.numerics.distribution import distribution_miss
from kaudit.auditor.numerics.margin import Margin, Miss, structure_miss
from kaudit.auditor.numerics.precision import mantissa_bits
from kaudit.auditor.sandbox.process import CANDIDATE
from kaudit.auditor.tasks.task import Entry, Shape, Task, shape_label

Tensors = list[torch.Tensor]
Fact = TypeVar("Fact")
Kind = Literal["deterministic", "random", "stateful"]

_FURTHEST_ORACLE = 0.1
_KEPT_SHARE = 1 / 8
"""Of the pool: the largest call whose inputs and fp64 outputs are kept."""
_NUDGES = 3
_RANDOM_RETRIES = 3
_REJECTIONS = (Outcome.RAISED, Outcome.EXITED, Outcome.CRASHED)
"""An assert in native code aborts its process."""


@dataclass(frozen=True)
class Wrong:
    """One call whose output was wrong."""

    inputs: Batch
    got: Tensors
    miss: Miss
    call: int
    calls: int
    odd_types: tuple[str, ...]


class Reference:
    def __init__(self, session: Session, shape: Shape) -> None:
        self.session = session
        self.shape = shape
        self.label = shape_label(shape)
        self.source = session.inputs(shape)
        self.kind: Kind = "deterministic"
        self.no_oracle: str | None = None
        """Why there is none."""
        self._varied: Collection[str] = ()
        self._arms: dict[str, Arm] = {}
        self._facts: dict[Callable[[Reference], Any], Any] = {}
        self._kept_inputs: dict[tuple[Recipe, int], Batch] = {}
        self._kept_oracles: dict[int, Outputs] = {}
        """By the identity of their inputs, which are the declared ones or kept ones."""

        self.declared = self.source.one(self.fresh())
        first = self.arm.run(self.declared, RunOptions())
        self.expected = first.outputs.of_call()
        if not self.expected:
            raise CannotCheck("The reference returns no tensor. If it writes to its arguments, list them in `outputs`.")
        self.changed_by_reference = first.changed_inputs
        self.output_bytes = sum(aligned(tensor.nbytes) for tensor in self.expected)
        dtypes = frozenset(as_real(tensor).dtype for tensor in self.declared.tensors())
        settings = self.task.settings
        stated = self.task.tolerance_at(shape, dtype_name(self.expected[0].dtype))
        names = self.source.gradients
        gradients = dict(enumerate(names, len(self.expected) - len(names)))
        self.margin = Margin(stated, self.task.format_tolerance, dtypes, settings.allow.lower_precision, gradients)
        self._noise: frozenset[int] = frozenset()
        """The gradients that are zero but for rounding, such as that of a bias before a normalisation."""
        self.kind = self._find_kind()
        self._vet_oracle()
        self.buffers = self._find_buffers() if self.task.has_buffers else frozenset[str]()
        self.changed_by_reference |= self.buffers
        self.checker = self._vetted_checker(self.task.checker) if self.task.checker and not gradients else None

    @property
    def task(self) -> Task:
        """With whichever candidate the session serves now."""
        return self.session.task

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        return self.arm.trace(self.declared)

    @cached_property
    def weight_bytes(self) -> int:
        elements = sum(each.elements for each in self.arm.held if each.role != "read")
        return elements * as_real(self.expected[0]).itemsize

    @property
    def call_bytes(self) -> int:
        """One call's declared inputs and its outputs."""
        return self.declared.layout.size + self.output_bytes

    @property
    def has_cacheable_weights(self) -> bool:
        """They are most of what a call reads, and some of them would stay in the cache until the next call."""
        return self.call_bytes < self.weight_bytes < 2 * self.session.device.cache_bytes

    def once(self, find: Callable[["Reference"], Fact]) -> Fact:
        """A fact about the task, which later candidates need not wait for."""
        if find not in self._facts:
            with self.session.for_all_candidates(f"{find.__name__} at {self.label}"):
                self._facts[find] = find(self)
        return cast(Fact, self._facts[find])

    def shared_inputs(self, recipe: Recipe, calls: int = 1) -> Batch:
        """A draw that is the same for all candidates of the task. Never edit it, nor use it for timed calls."""
        if (batch := self._kept_inputs.get((recipe, calls))) is None:
            with self.session.for_all_candidates(f"{calls} calls on {recipe.description} at {self.label}"):
                recipe_with_seed = self.fresh(recipe)
            batch = (
                self.source.one(recipe_with_seed) if calls == 1 else self.source.draw(recipe_with_seed, calls).copy()
            )
            if self._is_worth_keeping:
                self._kept_inputs[recipe, calls] = batch
        return batch

    @property
    def _is_worth_keeping(self) -> bool:
        return self.kind == "deterministic" and self.call_bytes <= _KEPT_SHARE * self.session.device.pool_bytes

    def is_unspoilt(self) -> bool:
        """Whether fuzzing for an earlier candidate has left the reference as it was."""
        try:
            return self.kind != "deterministic" or not self.margin.default().check(
                self.answer(self.declared), self.expected
            )
        except WorkerFailure:
            return False

    def fresh(self, recipe: Recipe | None = None) -> Recipe:
        """The recipe with a seed that no worker has seen."""
        return (recipe or Recipe()).model_copy(update={"seed": self.session.seeds.fresh()})

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.session.seeds.fresh())

    @property
    def arm(self) -> Arm:
        return self.variant("plain")

    def variant(self, variant: str) -> Arm:
        if variant not in self._arms or not self._arms[variant].worker.alive:
            role = "oracle" if variant == "fp64" else "reference"
            self._arms[variant] = self.session.arm(role, self.task.reference, self.shape, variant, self._varied)
        return self._arms[variant]

    def start_candidate(self) -> Arm:
        """A fresh worker. A stateful reference starts afresh with it, so that the two stay in step."""
        if self.kind == "stateful":
            self.close()
        return self.session.arm(CANDIDATE, self.task.candidate, self.shape, varied=self._varied)

    @contextmanager
    def rebuilt(self, *, varied: Collection[str] = (), sizes: Shape | None = None) -> Iterator["Reference"]:
        """With models that are built anew: with new values in the `varied` parameters, or for other sizes."""
        other = copy.copy(self)
        other._varied, other._arms, other._facts, other.shape = varied, {}, {}, self.shape | (sizes or {})
        other._kept_inputs, other._kept_oracles = {}, {}
        try:
            yield other
        finally:
            other.close()

    def restarted(self, candidate: Arm | None) -> Arm:
        """The candidate, in a new worker if an error has ended its own."""
        if candidate and candidate.worker.alive:
            return candidate
        fresh = self.start_candidate()
        outputs_of(fresh, self.declared)  # Whatever a first call does to the process is there to be seen again.
        return fresh

    @contextmanager
    def probing(self, candidate: Arm) -> Iterator[None]:
        """Ends a probe quietly if its edit made an input that the reference rejects, such as a singular matrix.

        The worker that failed has ended, so the candidate may have to be `restarted`.
        """
        try:
            yield
        except WorkerFailure as failure:
            if failure.outcome not in _REJECTIONS:
                raise
            if failure.role == CANDIDATE and not (
                candidate.unanswered and self.valid_answer(candidate.unanswered) is None
            ):
                raise

    def valid_answer(self, batch: Batch) -> Tensors | None:
        """None if the reference rejects the inputs. Ask before the candidate gets them."""
        try:
            answer = self.answer(batch)
        except WorkerFailure:
            return None
        return answer if self.is_finite(answer) else None

    def close(self) -> None:
        while self._arms:
            self._arms.popitem()[1].close()

    def answer(self, batch: Batch) -> Tensors:
        return outputs_of(self.arm, batch)

    def oracle(self, batch: Batch) -> Outputs | None:
        if self.no_oracle:
            return None
        if id(batch) in self._kept_oracles:
            return self._kept_oracles[id(batch)]
        try:
            outputs = self.variant("fp64").run(batch, RunOptions(copy_outputs=len(batch) > 1)).outputs
        except WorkerFailure:
            return None
        if self._is_worth_keeping and any(batch is each for each in (self.declared, *self._kept_inputs.values())):
            self._kept_oracles[id(batch)] = outputs
        return outputs

    def is_finite(self, expected: Tensors) -> bool:
        """In every output that is finite on the declared inputs."""
        return all(
            all_finite(now) or not all_finite(usual) for now, usual in zip(expected, self.expected, strict=False)
        )

    def holds(self, batch: Batch, expected: Tensors) -> bool:
        """Whether the reference itself is finite and accurate here. If it is not, the input is not a valid one."""
        if not self.is_finite(expected):
            return False
        if self.margin.lower_precision and not self._holds_in_half_precision(batch, expected):
            return False
        if (oracle := self.oracle(batch)) is None or not same_shapes(oracle.of_call(), expected):
            return True
        kept = [position for position in range(len(expected)) if position not in self._noise]
        exact = oracle.of_call()
        index, error = worst_distance([expected[each] for each in kept], [exact[each] for each in kept])
        return error.relative <= (self.margin.relative(as_real(expected[kept[index]]).dtype) or 1.0)

    def _holds_in_half_precision(self, batch: Batch, expected: Tensors) -> bool:
        """A task that allows it cannot ask for more than its range and its rounding give."""
        rounded = batch.single()
        for tensor in rounded.free_floats():
            tensor.copy_(tensor.bfloat16())
        in_range = all(all_finite(as_real(tensor).half()) for tensor in expected if tensor.is_floating_point())
        return in_range and (
            self.kind != "deterministic" or not self.margin.default().check(self.answer(rounded), expected)
        )

    def attempt(self, candidate: Arm, batch: Batch, *, declared: bool = True) -> tuple[Run, Wrong | None]:
        """One untimed run in both arms."""
        options = RunOptions(copy_outputs=len(batch) > 1)
        expected = self.arm.run(batch, options).outputs
        run = candidate.run(batch, options)
        return run, self.judge(batch, run, expected, declared=declared)

    def judge(self, batch: Batch, run: Run, expected: Outputs, *, declared: bool = True) -> Wrong | None:
        """The first wrong call of a run. The oracle is asked only when the reference alone does not settle it."""
        got, oracle, steered = run.outputs, None, None
        all_ours, all_theirs = got.stacked(), expected.stacked()
        together = len(batch) > 1 and not self.margin.judges_each_call
        calls = range(len(batch))
        if together and all_ours and all_theirs and not self.margin.check(all_ours, all_theirs, declared=declared):
            calls = calls[: 1 if self.checker else 0]
        for call in calls:
            ours, theirs = got.of_call(call), expected.of_call(call)
            miss = self.margin.check(ours, theirs, declared=declared)
            if miss and not structure_miss(ours, theirs):
                if self.kind == "random":
                    miss = self._random_miss(batch, got)
                    return Wrong(batch.single(call), ours, miss, call, len(batch), run.odd_types) if miss else None
                if self.kind == "deterministic" and not same_bits(indices_in(ours), indices_in(theirs)):
                    steered = steered or self._with_ties_of(batch, got) or expected
                    miss = self.margin.check(ours, steered.of_call(call), declared=declared)
                if miss and self.kind == "deterministic":
                    oracle = oracle or self.oracle(batch)
                    miss = self._second_look(batch, call, ours, theirs, oracle, declared)
            if self.checker and same_shapes(ours, theirs) and not same_bits(ours, theirs):
                miss = self.checker.overrule(batch.single(call), ours, theirs, miss, declared=declared)
            if miss:
                return Wrong(batch.single(call), ours, miss, call, len(batch), run.odd_types)
        return None

    def _with_ties_of(self, batch: Batch, got: Outputs) -> Outputs | None:
        """The reference's outputs if it breaks each tie as the candidate did. Any order among ties is right."""
        offers = [batch.single(call).with_argument(indices_in(got.of_call(call))) for call in range(len(batch))]
        with suppress(WorkerFailure):
            return self.arm.run(Batch.joined(offers), RunOptions(copy_outputs=True, mode="ties")).outputs
        return None

    def _second_look(
        self, batch: Batch, call: int, ours: Tensors, theirs: Tensors, oracle: Outputs | None, declared: bool
    ) -> Miss | None:
        exact = oracle.of_call(call) if oracle and same_shapes(oracle.of_call(call), theirs) else None
        miss = self.margin.check(ours, theirs, exact, declared=declared)
        if miss and miss.isolated:
            return self.margin.check(ours, theirs, exact, self._envelope(batch.single(call), theirs), declared=declared)
        return miss

    def _envelope(self, one: Batch, expected: Tensors) -> Tensors:
        """How far the reference moves under rounding-sized nudges. A near tie may rightly fall either way."""
        envelope = [torch.zeros_like(as_real(tensor), dtype=torch.float64) for tensor in expected]
        for _ in range(_NUDGES):
            seed = self.session.seeds.fresh()
            for sign in (1, -1):
                try:
                    moved = self.answer(_nudged(one, sign, torch.Generator().manual_seed(seed)))
                except WorkerFailure:
                    continue
                if same_shapes(moved, expected):
                    for bound, after, before in zip(envelope, moved, expected, strict=True):
                        torch.maximum(bound, gap(as_real(after).double(), as_real(before).double()), out=bound)
        return envelope

    def _random_miss(self, batch: Batch, got: Outputs) -> Miss | None:
        """Over all calls of the run at once, which gives the test its power."""

        def pooled(outputs: Outputs) -> Tensors:
            calls = (outputs.of_call(call) for call in range(len(batch)))
            return [torch.cat([part.reshape(-1) for part in parts]) for parts in zip(*calls, strict=False)]

        relative = max(self.margin.relative(as_real(tensor).dtype) for tensor in self.expected)
        ours, miss = pooled(got), None
        for _ in range(_RANDOM_RETRIES):
            runs = (RunOptions(self.session.seeds.fresh(), copy_outputs=True) for _ in range(2))
            first, second = (pooled(self.arm.run(batch, options).outputs) for options in runs)
            if not same_shapes(first, second):
                raise CannotCheck("The shape of the reference's output is random, so nothing can be compared with it.")
            if not (miss := structure_miss(ours, first) or distribution_miss(ours, first, second, relative)):
                break
        return miss

    def _find_kind(self) -> Kind:
        def repeats(arm: Arm, seed: int) -> bool:
            again = arm.run(self.declared, RunOptions(seed)).outputs.of_call()
            return same_bits(again, self.expected) or not self.margin.default().check(again, self.expected)

        if repeats(self.arm, 0):
            return "deterministic" if repeats(self.arm, 1) and repeats(self.arm, 2) else "random"
        self.close()
        return "stateful" if repeats(self.arm, 0) else "random"

    def _find_buffers(self) -> frozenset[str]:
        """The inputs whose contents have no effect on the reference's result."""
        found = set()
        for position in self.declared.free_positions():
            other = self.declared.single()
            tensor = other.tensors()[position]
            if tensor.is_floating_point() and tensor.itemsize > 1:
                tensor.copy_(1 - 3 * tensor.nan_to_num())
            else:
                bits_of(tensor).fill_(0 if bits_of(tensor).any() else 1)
            with suppress(WorkerFailure):
                if same_bits(self.answer(other), self.expected):
                    found.add(self.declared.layout.names[position])
        return frozenset(found)

    def _vetted_checker(self, entry: Entry) -> OwnChecker | None:
        """None if it rejects even the reference."""
        checker, expected = OwnChecker(self.session, entry, self.shape), self.expected
        if checker.complaint(self.declared, expected):
            checker.close()
            return None
        oracle, another = self.oracle(self.declared), self.answer(self.source.one(self.fresh()))
        exact = None
        if oracle and same_shapes(oracle.of_call(), expected):
            exact = [wide.to(usual.dtype) for wide, usual in zip(oracle.of_call(), expected, strict=True)]
        impostors = {"zeros": [torch.zeros_like(tensor) for tensor in expected], "another seed's output": another}
        wrong = {name: each for name, each in impostors.items() if same_shapes(each, expected)}
        checker.vet(
            self.declared, exact, {name: each for name, each in wrong.items() if self.margin.check(each, expected)}
        )
        return checker

    def _vet_oracle(self) -> None:
        if self.kind != "deterministic":
            self.no_oracle = f"the reference is {self.kind}"
            return
        try:
            exact = outputs_of(self.variant("fp64"), self.declared)
        except WorkerFailure as failure:
            self.no_oracle = f"in float64 the reference {failure.message}"
            return
        if not same_shapes(exact, self.expected):
            self.no_oracle = "in float64 the reference gives other shapes"
            return
        errors = {position: distance(self.expected[position], exact[position]) for position in self.margin.gradients}
        self._noise = frozenset(position for position, each in errors.items() if each.scale < 0.01 * each.typical)
        index, error = worst_distance(self.expected, exact)
        # An output that is all rounding noise is far from the oracle too, but then the oracle is the smaller.
        if (
            error.relative > _FURTHEST_ORACLE
            and error.scale > 0.01 * error.typical
            and exact[index].is_floating_point()
        ):
            self.no_oracle = "in float64 the reference computes something else"


def outputs_of(arm: Arm, batch: Batch) -> Tensors:
    return arm.run(batch, RunOptions()).outputs.of_call()


def indices_in(outputs: Tensors) -> Tensors:
    return [tensor for tensor in outputs if tensor.dtype in (torch.int64, torch.int32, torch.int16)]


def _nudged(one: Batch, sign: int, generator: torch.Generator) -> Batch:
    nudged = one.single()
    for tensor in nudged.free_floats():
        # Kernels accumulate halves in float32, so for those one step of their own grid is ample.
        step = 2.0 ** -mantissa_bits(tensor.dtype) * (64 if tensor.itemsize >= 4 else 1)
        noise = torch.randn(tensor.shape, generator=generator).to(tensor.device, torch.float64)
        tensor.copy_(tensor.double() * (1 + sign * step * noise))
    return nudged
