"""Turns a traced pair into a task for the trusted harness, and adds the caveats to that task's result."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from kaudit.auditor.compare.records import INDEPENDENCE, ComparisonRun
from kaudit.auditor.config.schema import TaskSettings
from kaudit.auditor.ipc.recovery_plans import RECOVERY_MODULE, SHAPE_KEY, ArmPlan, Feed, RecoveryPlan
from kaudit.auditor.ipc.traces import BACKWARD, Arm, Geometry, Input, Source, Trace
from kaudit.auditor.model import Category, Finding, NotChecked
from kaudit.auditor.model.findings import RUNNING_THE_KERNEL
from kaudit.auditor.scripts.commands import USUAL_ENV, Command
from kaudit.auditor.scripts.pairing import Pair, describe_inputs, is_element_loop, title
from kaudit.auditor.tasks.task import Entry, Task
from kaudit.rules.incorrect.candidate_crash import CandidateCrash
from kaudit.rules.incorrect.wrong_output import WrongOutput

_POLICY = ("tolerance", "allow", "require", "fuzz", "build", "pythonpath", "extra_baselines")


class Unrecoverable(Exception):
    """Says why the arms cannot be run apart from their script."""


def recovery_plan(
    commands: Sequence[Command], pairs: Sequence[Pair], trace: Trace, seconds: float, *, modelled: bool
) -> RecoveryPlan:
    calls = [call for arm in trace.arms for call in arm.program]
    return RecoveryPlan(
        seconds=seconds,
        modelled=modelled,
        sites=tuple(sorted({site for call in calls for site in (call.sites if call.callee.place else [call.site])})),
        loops=tuple(sorted(trace.repeating_loops)),
        # A backward pass uses up its forward pass's result.
        keys=() if any(arm.has_backward for arm in trace.arms) else tuple(sorted({call.key for call in calls})),
        shapes={pair.shape: _arm_plans(pair, commands) for pair in pairs},
    )


def _arm_plans(pair: Pair, commands: Sequence[Command]) -> tuple[ArmPlan, ArmPlan]:
    for arm in pair.arms:
        if arm.unrecoverable:
            raise Unrecoverable(f"{title(arm)} cannot run apart from the script: {arm.unrecoverable}")
    if pair.baseline.has_backward != pair.candidate.has_backward:
        raise Unrecoverable("Only one of the two arms runs a backward pass")
    theirs, ours = (_arguments(arm, other) for arm, other in (pair.arms, pair.arms[::-1]))
    if len(theirs) != len(ours):
        baseline, candidate = map(title, pair.arms)
        raise Unrecoverable(f"{baseline} reads {len(theirs)} tensors, and {candidate} {len(ours)}")

    def plan(arm: Arm, other: Arm, arguments: list[Input]) -> ArmPlan:
        shared = {each.storage for each in arguments} == {each.storage for each in theirs}
        feeds = []
        for each in arm.inputs:
            if each not in arguments:
                feeds.append(Feed(argument=None, written=True, zeroed=each.accumulates))
                continue
            position, view = arguments.index(each), None
            if shared:  # The arms may take the same tensors in another order, or as other views.
                alike = [n for n, one in enumerate(theirs) if one.storage == each.storage]
                position = min(
                    alike, key=lambda n: (abs(theirs[n].offset - each.offset), theirs[n].strides != each.strides)
                )
                whole = theirs[position]
                if (each.shape, each.strides) != (whole.shape, whole.strides) and each.bytes == whole.bytes:
                    view = Geometry.model_validate(each.model_dump() | {"offset": each.offset - whole.offset})
            feeds.append(Feed(argument=position, view=view, written=each.written, requires_grad=each.requires_grad))
        return ArmPlan(
            command=commands[arm.run].line,
            program=arm.program,
            feeds=tuple(feeds),
            keeps_dtype=_is_promoted(arm, other),
            result=_compared_part(arm, other) or len(arm.program) - 1 - _shared_tail(pair),
            has_backward=arm.has_backward,
            takes_upstream=_shared_tail(pair) >= 2 and all(map(_differentiates_a_sum, pair.arms)),
        )

    return plan(pair.baseline, pair.candidate, theirs), plan(pair.candidate, pair.baseline, ours)


def _is_promoted(arm: Arm, other: Arm) -> bool:
    """numpy widens float32 without being asked, as when a mask is added."""
    on_arrays = any(each.is_array for each in arm.inputs)
    is_narrow = {each.dtype for each in arm.inputs if each.dtype.startswith("float")} == {"float32"}
    return on_arrays and is_narrow and arm.returns_float64 and not other.returns_float64


def _compared_part(arm: Arm, other: Arm) -> Source | None:
    """None for all of its result. Attention, for one, may return its weights too where the other arm does not."""
    if arm.output_shapes == other.output_shapes:
        return None
    if arm.picked or len(other.output_shapes) != 1 or other.output_shapes[0] not in arm.output_shapes:
        return arm.picked
    return Source(step=len(arm.program) - 1, index=arm.output_shapes.index(other.output_shapes[0]))


def _shared_tail(pair: Pair) -> int:
    """The steps after the kernels that both arms take to a loss and its gradients. A loss would hide wrong outputs."""
    tails = zip(*(arm.program[:0:-1] for arm in pair.arms), strict=False)
    alike = takewhile(lambda calls: calls[0].callee.identity == calls[1].callee.identity, tails)
    return len(list(alike)) if pair.baseline.has_backward else 0


def _differentiates_a_sum(arm: Arm) -> bool:
    """Its upstream gradient is then constant, under which a softmax's gradient is all zeros."""
    total, backward = arm.program[-2:]
    plain = all(isinstance(call.template, list) and len(call.template) == 1 for call in (total, backward))
    return plain and total.callee.name in ("torch.sum", "torch.mean") and backward.callee.name == BACKWARD[0]


def _arguments(arm: Arm, other: Arm) -> list[Input]:
    """All but its output buffers."""
    read_by_other = {each.storage for each in other.inputs if not each.written}
    found = [each for each in arm.inputs if not each.written or each.storage in read_by_other]
    enough = len(found) >= max(sum(not each.written for each in other.inputs), 1)
    return found if enough else list(arm.inputs)


def as_task(
    name: str, root: Path, commands: Sequence[Command], pair: Pair, plan: RecoveryPlan, policy: TaskSettings
) -> Task:
    def entry(role: str, arm: Arm) -> Entry:
        place = next((call.callee.place for call in arm.program if call.callee.place), arm.place)
        return Entry(place.path, role, place.line, RECOVERY_MODULE, recipe=plan.model_dump_json())

    # Each worker sets the rest of its own command's variables as it runs the script.
    common = {key: value for key, value in commands[0].env.items() if commands[-1].env.get(key) == value}
    settings = TaskSettings(
        **{key: getattr(policy, key) for key in _POLICY},
        env=USUAL_ENV | policy.env | common,
        shapes=[{SHAPE_KEY: label} for label in plan.shapes],
    )
    plans = [arm for arms in plan.shapes.values() for arm in arms]
    feeds = [feed for arm in plans for feed in arm.feeds]
    sources = [each for arm in plans for call in arm.program for each in call.sources]
    sources += [arm.result for arm in plans if isinstance(arm.result, Source)]
    if any(feed.view for feed in feeds) or any(source.view for source in sources):
        fuzz = settings.fuzz.model_copy(update={"skip": [*settings.fuzz.skip, "strides"]})
        settings = settings.model_copy(update={"fuzz": fuzz})
    if any(feed.written and feed.argument is not None for feed in feeds):  # No task forbids it.
        settings = settings.model_copy(update={"allow": settings.allow.model_copy(update={"inplace_inputs": True})})
    baseline = entry("baseline", pair.baseline)
    return Task(
        name=name,
        root=root,
        reference=baseline,
        baseline=baseline,
        candidate=entry("candidate", pair.candidate),
        inputs=replace(baseline, name="inputs"),
        init_inputs=None,
        settings=settings,
    )


def with_doubts(run: ComparisonRun, pair: Pair, script: str) -> ComparisonRun:
    """No one has declared that these two compute the same, so a mismatch from the start may be our wrong guess."""

    def gap(check: str, reason: str, *, required: bool = False) -> NotChecked:
        return NotChecked(check=check, reason=reason, required=required, comparison=run.comparison.name)

    gaps = [each for each in run.not_checked if each.check != INDEPENDENCE]
    gaps.append(gap(INDEPENDENCE, f"Both arms were lifted out of {script}, which also runs in the trusted workers."))
    if any(arm.has_weights for arm in pair.arms):
        gaps.append(gap("fuzzing: parameters", "The weights are the script's own."))
    for arm, other in (pair.arms, pair.arms[::-1]):
        if len(arm.output_shapes) > 1 and _compared_part(arm, other):
            reason = f"Only one is compared with {title(other)}. Making the others is part of its time."
            gaps.append(gap(f"the other results of {title(arm)}", reason))
    run = run.with_remarks(*_remarks(pair))
    errors = [each for each in run.findings if each.fails]
    from_the_start = not (run.comparison.numerics and run.comparison.numerics.accuracy)
    if len(errors) != 1 or errors[0].rule not in (WrongOutput.id, CandidateCrash.id):
        return replace(run, not_checked=tuple(gaps))
    # Where the baseline is a guess, so is which of the two is wrong.
    if pair.guessed or (from_the_start and (pair.ratio is None or _may_rightly_differ(pair, run, errors[0]))):
        cure = "If they should agree, name them as `reference` and `candidate` in kaudit.toml."
        reason = f"{title(pair.candidate)} and {title(pair.baseline)} do not agree. {errors[0].message} {cure}"
        gaps.append(gap(RUNNING_THE_KERNEL, reason, required=True))
        run = replace(run, findings=tuple(each for each in run.findings if each.category is Category.TASK))
    return replace(run, not_checked=tuple(gaps))


def _remarks(pair: Pair) -> Iterator[str]:
    """What a reader of the speedup must know of the work in it."""
    if pair.baseline.has_backward:
        yield "Each call is a forward and a backward pass, with its gradients checked."
    if len(pair.baseline.output_shapes) > 1 and _compared_part(*pair.arms):
        yield "The baseline returns results that the candidate does not, so some of the gain may be work left out."
    if _is_promoted(*pair.arms):
        yield "numpy widens the baseline's result to float64, so some of the gain may be the narrower type."


def _may_rightly_differ(pair: Pair, run: ComparisonRun, error: Finding) -> bool:
    return (
        error.rule == CandidateCrash.id
        or run.has_other_structure
        or describe_inputs(pair.baseline) != describe_inputs(pair.candidate)
        or any(arm.has_weights or len(arm.program) - _shared_tail(pair) > 1 for arm in pair.arms)
        or any(map(is_element_loop, pair.arms))  # Which variable holds its result is a guess.
        # Nothing shows how numpy made an input, so the fresh one may lack what a kernel rightly relies on.
        or any(each.is_array for each in pair.baseline.inputs)
    )
