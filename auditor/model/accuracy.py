"""What the numerics and the fuzzer measured."""

from typing import Literal

from pydantic import JsonValue

from kaudit.auditor.model.base import Record
from kaudit.auditor.model.timing import Interval


class ArmError(Record):
    """One arm's distance from the fp64 oracle. A figure that is not finite is None."""

    relative_l2: float | None
    max_absolute: float | None
    significant_bits: float | None
    """None for integer outputs too."""


class Accuracy(Record):
    """Both arms on one shape and one kind of input; the worst output counts."""

    shape: str
    inputs: str
    """`declared` or `zero-mean`."""
    dtype: str
    reference: ArmError | None
    """None where no oracle could be run; the candidate's error is then from the reference."""
    candidate: ArmError
    bitwise_equal: bool
    gradient: str | None = None
    """Set when the worst output is a gradient: what it is the gradient of."""


class Numerics(Record):
    margin: str
    """The error margin in force, in words."""
    reference_kind: Literal["deterministic", "random", "stateful"]
    accuracy: tuple[Accuracy, ...] = ()
    repeats_bitwise: bool | None = None
    """None where it could not be told."""
    batch_invariant: bool | None = None


class FuzzCase(Record):
    shape: str
    description: str
    ordinary: bool
    """A wrong result on an ordinary case is an error; on any other, a warning."""
    outcome: Literal["passed", "failed", "skipped"]
    """`skipped` where the reference itself does not hold, or the case changed nothing."""
    detail: str = ""


class CounterExample(Record):
    """The simplest failing recipe that was found."""

    description: str
    detail: str
    recipe: dict[str, JsonValue]
    shape: dict[str, JsonValue]
    model_seed: int
    file: str | None = None
    """The saved case, relative to the report folder. `kaudit replay` reruns it."""
    rule: str | None = None
    """That of the finding which it proves."""


class Fuzzing(Record):
    cases: tuple[FuzzCase, ...] = ()
    counter_examples: tuple[CounterExample, ...] = ()


class Quality(Record):
    """The whole model's metric with each arm as its kernel."""

    metric: str
    better: Literal["lower", "higher"]
    reference: float
    candidate: float | None
    """None if it is not finite, as is `loss`."""
    loss: float | None
    """How much worse the candidate is. A gain is negative."""
    allowed_loss: float
    absolute: bool
    """Whether losses are in the metric's own unit. Otherwise they are shares of the reference's figure."""
    kernel_calls: int
    speedup: Interval | None = None
    """Of the whole model. It is valid only if the comparison passed."""
    kernel_share: float | None = None
    """Of the model's time, with the baseline."""
