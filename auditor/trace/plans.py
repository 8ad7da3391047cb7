"""What the judge tells a worker about the arms to lift out of a script."""

from kaudit.auditor.trace.records import Call, Geometry, Traced

RECOVERY_MODULE = "kaudit.auditor.trace.recovery"
SHAPE_KEY = "inputs"


class Feed(Traced):
    """What one input of an arm is given."""

    argument: int | None
    """The position among the harness's inputs. None for an output buffer, which each call gets anew."""
    view: Geometry | None = None
    written: bool = False
    zeroed: bool = False


class ArmPlan(Traced):
    command: tuple[str, ...]
    program: tuple[Call, ...]
    feeds: tuple[Feed, ...]


class RecoveryPlan(Traced):
    seconds: float
    modelled: bool
    sites: tuple[str, ...]
    keys: tuple[str, ...]
    """Of all the calls that the script times."""
    shapes: dict[str, tuple[ArmPlan, ArmPlan]]
    """The baseline and the candidate, for each label."""
