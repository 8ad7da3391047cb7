"""What the judge tells a worker about the arms to lift out of a script."""

from kaudit.auditor.ipc.traces import Call, Geometry, Source, Traced

RECOVERY_MODULE = "kaudit.auditor.worker.trace.recovery"
SHAPE_KEY = "inputs"


class Feed(Traced):
    """What one input of an arm is given."""

    argument: int | None
    """The position among the harness's inputs. None for an output buffer, which each call gets anew."""
    view: Geometry | None = None
    written: bool = False
    zeroed: bool = False
    requires_grad: bool = False


class ArmPlan(Traced):
    command: tuple[str, ...]
    program: tuple[Call, ...]
    feeds: tuple[Feed, ...]
    result: Source | int
    """What it returns: one tensor, or all that a step returns."""
    keeps_dtype: bool = False
    """numpy may promote a result to float64 where the other arm keeps the inputs' dtype."""
    has_backward: bool = False
    takes_upstream: bool = False
    """Its last two steps are `.sum().backward()`. The harness's last input, a random gradient, replaces the sum."""


class RecoveryPlan(Traced):
    seconds: float
    modelled: bool
    sites: tuple[str, ...]
    loops: tuple[str, ...]
    """The sites of loops that only repeat themselves."""
    keys: tuple[str, ...]
    """Of the calls that the script times, where one result can stand for the next."""
    shapes: dict[str, tuple[ArmPlan, ArmPlan]]
    """The baseline and the candidate, for each label."""
