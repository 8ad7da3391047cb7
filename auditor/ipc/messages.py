"""The replies that a worker may give. Anything else ends it."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt

from kaudit.auditor.ipc.failures import Outcome
from kaudit.auditor.ipc.layout import CallLayout, Message, TensorLayout

__all__ = ["Message"]

Text = Annotated[str, Field(max_length=4000)]
Address = Annotated[int, Field(ge=0, lt=1 << 63)]
Line = Annotated[int, Field(ge=1, le=10**8)]


def _reportable(outcome: Outcome) -> Outcome:
    if outcome in (Outcome.CRASHED, Outcome.HUNG, Outcome.FLOODED, Outcome.GARBLED):
        raise ValueError("only the judge can see that")
    return outcome


class Done(Message):
    pass


class Raised(Message):
    outcome: Annotated[Outcome, AfterValidator(_reportable)]
    message: Text
    path: Text | None = None
    line: Line | None = None


class Confined(Message):
    layers: dict[str, bool]


class HeldTensor(Message):
    """A floating tensor of a model, as its constructor left it."""

    name: Text
    role: Literal["parameter", "statistic", "other", "read"]
    """A `statistic` is a running mean or variance. `read` is one that the constructor read, and may have dropped."""
    fingerprint: Text
    """Of its size and values."""
    is_uniform: bool
    elements: NonNegativeInt


class Built(Message):
    tensors: tuple[HeldTensor, ...]


class Drawn(Message):
    layouts: tuple[CallLayout, ...]
    calls: tuple[NonNegativeInt, ...]
    """The index of each call's layout."""
    is_varied: bool
    """The recipe changed a value."""


class Trained(Message):
    """A parameter of the reference that gets a gradient."""

    name: Text
    shape: tuple[int, ...]
    fingerprint: Text


class Generating(Message):
    sizes: dict[str, int]
    built_with: tuple[Text, ...] = ()
    """The names that the model's constructor arguments are made from."""
    gradients: tuple[Text, ...] = ()
    """What each gradient is of, in the order in which they follow the outputs."""
    trained: tuple[Trained, ...] = ()


class Evaluating(Message):
    """Either the model's next call of its kernel, or the end of its run."""

    call: CallLayout | None = None
    metric: float | None = None
    """None if it is not finite."""
    calls: NonNegativeInt = 0
    other_seconds: float = 0.0
    """Spent between the kernel's calls."""


class Origin(Message):
    own_kernel: bool | None


class Block(Message):
    """A piece of a worker's GPU memory."""

    address: Address
    handle: Annotated[str, Field(pattern=r"^[0-9a-f]{128}$")] | None
    """None for its mapping of the inputs."""


class Staged(Message):
    own_seconds: Annotated[float, Field(ge=0)] = 0.0
    """In a control: what the kernel's stand-in would take in a plain loop, which is not the harness's cost."""
    blocks: Annotated[tuple[Block, ...], Field(max_length=1 << 16)] | None = None
    """All that it has. None if they are as last told."""


class Finished(Staged):
    regions: tuple[Address, ...]
    """The address and the size of each output in turn."""


class Idled(Message):
    changed: bool


class Described(Message):
    layouts: tuple[tuple[TensorLayout, ...], ...]
    calls: tuple[NonNegativeInt, ...]
    odd_types: tuple[Text, ...]
    peak_bytes: Address | None = None
    """On a device whose memory the judge cannot watch: the most that the run added."""


class Inspection(Message):
    patched: tuple[Text, ...]
    flags: dict[Text, Text]
    """The backend settings that differ from a fresh process's."""
    threads: tuple[Text, ...]
    reduced_precision: bool
    """The settings in force let float32 ops run at lower precision."""
    pinned_cache: NonNegativeInt
    unjoined: bool
    """On a modelled GPU: a call returned with work on a stream that the caller's does not wait for."""


class EmulationFaults(Message):
    faults: tuple[Text, ...]


class Op(Message):
    name: Text
    flops: Address
    narrow: Text | None
    """The narrowest floating dtype among its tensors, if below float32."""
    moves_only: bool
    path: Text | None
    line: Line | None


class Trace(Message):
    ops: tuple[Op, ...]


class Covered(Message):
    lines: dict[Text, tuple[Line, ...]]
    steps: frozenset[int]
    """A number for each line and instruction that ran. Two calls took the same path if these are equal."""


class Peaks(Message):
    flops_per_second: float
    bytes_per_second: float
