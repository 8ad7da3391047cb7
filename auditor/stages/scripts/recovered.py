"""Turns a traced pair into a task for the trusted harness, and words what the harness makes of it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kaudit.auditor.config.schema import TaskSettings
from kaudit.auditor.model import Category, NotChecked
from kaudit.auditor.model.findings import RUNNING_THE_KERNEL
from kaudit.auditor.stages.observed import Observed
from kaudit.auditor.stages.scripts.commands import Command
from kaudit.auditor.stages.scripts.pairing import Pair, describe_inputs, title
from kaudit.auditor.tasks.task import Entry, Task
from kaudit.auditor.trace.plans import RECOVERY_MODULE, SHAPE_KEY, ArmPlan, Feed, RecoveryPlan
from kaudit.auditor.trace.records import Arm, Geometry, Input

_POLICY = ("tolerance", "allow", "require", "fuzz", "build", "pythonpath", "extra_baselines")


class Unrecoverable(Exception):
    """Says why the arms cannot be run apart from their script."""


def recovery_plan(
    commands: Sequence[Command], pairs: Sequence[Pair], timed: Sequence[Arm], seconds: float, *, modelled: bool
) -> RecoveryPlan:
    calls = [call for arm in timed for call in arm.program]
    return RecoveryPlan(
        seconds=seconds,
        modelled=modelled,
        sites=tuple(sorted({site for call in calls for site in (call.sites if call.callee.place else [call.site])})),
        keys=tuple(sorted({call.key for call in calls})),
        shapes={pair.shape: _arm_plans(pair, commands) for pair in pairs},
    )


def _arm_plans(pair: Pair, commands: Sequence[Command]) -> tuple[ArmPlan, ArmPlan]:
    for arm in pair.arms:
        if arm.unrecoverable:
            raise Unrecoverable(f"{title(arm)} cannot run apart from the script: {arm.unrecoverable}")
    theirs, ours = (_arguments(arm, other) for arm, other in (pair.arms, pair.arms[::-1]))
    if len(theirs) != len(ours):
        raise Unrecoverable(
            f"{title(pair.baseline)} reads {len(theirs)} tensors, and {title(pair.candidate)} {len(ours)}"
        )

    def plan(arm: Arm, arguments: list[Input]) -> ArmPlan:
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
            feeds.append(Feed(argument=position, view=view, written=each.written))
        return ArmPlan(command=commands[arm.run].line, program=arm.program, feeds=tuple(feeds))

    return plan(pair.baseline, theirs), plan(pair.candidate, ours)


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
        env=policy.env | common | {"MPLBACKEND": "agg"},
        shapes=[{SHAPE_KEY: label} for label in plan.shapes],
    )
    feeds = [feed for arms in plan.shapes.values() for arm in arms for feed in arm.feeds]
    if any(feed.view for feed in feeds):
        settings = settings.model_copy(
            update={"fuzz": settings.fuzz.model_copy(update={"skip": [*settings.fuzz.skip, "strides"]})}
        )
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


def with_doubts(run: Observed, pair: Pair, script: str) -> Observed:
    """No one has declared that these two compute the same, so a mismatch from the start may be our wrong guess."""

    def gap(check: str, reason: str, *, required: bool = False) -> NotChecked:
        return NotChecked(check=check, reason=reason, required=required, comparison=run.comparison.name)

    independence = "the reference's independence from the candidate"
    gaps = [each for each in run.not_checked if each.check != independence]
    gaps.append(gap(independence, f"Both arms were lifted out of {script}, which also runs in the trusted workers."))
    if any(arm.has_weights for arm in pair.arms):
        gaps.append(gap("fuzzing: parameters", "The weights are the script's own."))
    errors = [each for each in run.findings if each.fails]
    from_the_start = not (run.comparison.numerics and run.comparison.numerics.accuracy)
    if from_the_start and len(errors) == 1 and errors[0].rule in ("wrong-output", "candidate-crash"):
        unlike = any(words in errors[0].message for words in ("the shape is", "the dtype is", "tensors, and the"))
        unlike |= (
            describe_inputs(pair.baseline) != describe_inputs(pair.candidate) or errors[0].rule == "candidate-crash"
        )
        unlike |= (
            any(arm.has_weights for arm in pair.arms) or len(pair.baseline.program) + len(pair.candidate.program) > 2
        )
        if unlike or pair.ratio is None:
            cure = "If they should agree, name them as `reference` and `candidate` in kaudit.toml."
            reason = f"{title(pair.candidate)} and {title(pair.baseline)} do not agree. {errors[0].message} {cure}"
            gaps.append(gap(RUNNING_THE_KERNEL, reason, required=True))
            findings = tuple(each for each in run.findings if each.category is Category.TASK)
            return replace(run, findings=findings, not_checked=tuple(gaps))
    return replace(run, not_checked=tuple(gaps))
