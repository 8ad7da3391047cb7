"""What a traced script's worker tells the judge, and what the judge asks of a repeat run."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, NonNegativeInt, PositiveInt

Text = Annotated[str, Field(max_length=8000)]
Seconds = Annotated[float, Field(gt=0, lt=1e9)]
Settings = dict[Text, Text]
BACKWARD = ("torch.backward", "torch.grad")
EVENTS, PROFILER, PYTEST_BENCHMARK = "CUDA events", "torch.profiler", "pytest-benchmark"
WHOLE_LOOPS = "KAUDIT_WHOLE_LOOPS"
"""Set in a worker's environment for a script that breaks when its loops are cut."""
ELEMENT_LOOP = "the loop at line"
"""Starts the name of timed statements that were made into a function."""


def quantile_name(share: float) -> str:
    return {0: "minimum", 0.5: "median", 1: "maximum"}.get(share) or f"{share:.0%} quantile"


class Traced(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Place(Traced):
    path: Text
    line: Annotated[int, Field(ge=1, le=10**8)]


class Callee(Traced):
    name: Text
    identity: Text
    """The same in every run of the script."""
    place: Place | None = None
    """Where the repo defines it."""
    library: bool = False
    """It is torch's, numpy's or scipy's own."""


class Geometry(Traced):
    dtype: Text
    shape: tuple[NonNegativeInt, ...]
    strides: tuple[NonNegativeInt, ...]
    offset: int


class Input(Geometry):
    storage: int
    bytes: NonNegativeInt
    values: Literal["varied", "constant", "whole numbers", "not floating"]
    written: bool = False
    accumulates: bool = False
    """Each call changes it further."""
    requires_grad: bool = False
    is_array: bool = False


class Source(Traced):
    """Where one tensor argument of a step comes from: an input, or a tensor that an earlier step returned."""

    step: NonNegativeInt | None = None
    index: NonNegativeInt
    view: Geometry | None = None
    """Its offset counts from that of the tensor that it is a view of."""


class Call(Traced):
    key: Text
    """The callee with its arguments' shapes and constants."""
    callee: Callee
    site: Text
    sites: tuple[Text, ...]
    """All places that call this callee."""
    sources: tuple[Source, ...] = ()
    template: JsonValue = None
    """Its arguments, if they are only tensors and plain values."""


class Extra(Traced):
    """Something beside the op that the script does in or between its samples."""

    what: Text
    place: Place
    site: Text | None = None
    bytes: NonNegativeInt = 0


class Arm(Traced):
    """One callable, timed on one set of shapes from one place."""

    key: Text
    name: Text
    run: NonNegativeInt = 0
    """Which command timed it, where two make a pair. The judge sets this."""
    label: Text | None
    """What the script calls it, such as a `provider`."""
    point: Text | None
    """Its x values in a `perf_report`."""
    stack: Annotated[tuple[Place, ...], Field(min_length=1)]
    """Where its clock starts, outermost first."""
    stop: Place
    place: Place
    """Where it is called."""
    clock: Text
    helper_statistic: Text | None = None
    budget: Text | None = None
    """A helper's time for warm-up and samples, which replaces counts."""
    samples: Annotated[tuple[Seconds, ...], Field(min_length=1)]
    """For one window each."""
    calls: PositiveInt
    """In each window."""
    first: NonNegativeInt
    last: NonNegativeInt
    """The positions of its first and last windows among all."""
    warm_ups: NonNegativeInt
    marker: Call
    """The call by which a repeat run knows it."""
    marker_calls: PositiveInt = 1
    program: tuple[Call, ...]
    unrecoverable: Text | None = None
    inputs: tuple[Input, ...]
    output_shapes: tuple[tuple[NonNegativeInt, ...], ...] = ()
    """Of all that its last call returns."""
    returns_float64: bool = False
    picked: Source | None = None
    """The part of that which the script takes, as in `f(x)[0]`."""
    has_backward: bool = False
    is_model: bool = False
    """Its first call is of a `torch.nn.Module`."""
    has_weights: bool = False
    settings: Settings
    on_gpu: bool = False
    graphed: bool = False
    unfinished: Literal["unsynced", "other stream", "kernel's stream"] | None = None
    """Device work that its clock does not wait for."""
    backlog: bool = False
    """Earlier device work was still queued when its host clock started."""
    flush: Extra | None = None
    rewarm: Extra | None = None
    rotation_bytes: NonNegativeInt = 0
    pause: Extra | None = None
    flush_inside: Extra | None = None
    setup_inside: tuple[Extra, ...] = ()

    @property
    def input_bytes(self) -> int:
        return sum(each.bytes for each in self.inputs)


class Arithmetic(Traced):
    """What the script did with floats: `mul`, `truediv`, `round`, or `show`."""

    operation: Literal["mul", "truediv", "round", "show"]
    left: float
    right: float = 0.0
    result: float = 0.0
    place: Place


class Ending(Traced):
    outcome: Literal["finished", "failed", "stopped"]
    message: Text = ""
    lacks_gpu: bool = False
    wants_arguments: bool = False
    output: Annotated[str, Field(max_length=1 << 17)] = ""
    stderr: Text = ""
    """The end of it."""


class Trace(Traced):
    ending: Ending
    arms: tuple[Arm, ...] = ()
    arithmetic: tuple[Arithmetic, ...] = ()
    compares_outputs: Place | None = None
    sweep_points: tuple[NonNegativeInt, NonNegativeInt] = (0, 0)
    """Of `perf_report`: how many were kept, and how many there are."""
    left_eager: bool = False
    """It called code that it had given to `torch.compile`, and that code ran uncompiled."""
    skipped_seconds: Annotated[float, Field(ge=0, lt=1e9)] = 0.0
    """About how long the turns that were cut from its loops would have taken."""
    repeating_loops: tuple[Text, ...] = ()
    """The sites of loops that do the same in every turn, and read no clock."""

    @property
    def is_altered(self) -> bool:
        """Whether the figures that the script printed say nothing about it."""
        return self.left_eager or self.skipped_seconds > 0


class Remedies(Traced):
    """What a repeat run changes. Their own time is kept out of the samples."""

    flush_bytes: NonNegativeInt = 0
    warm_up: bool = False
    synchronize: bool = False
    """Any remedy also waits for the device around each call. This asks for that alone."""
    unclocked_sites: tuple[str, ...] = ()
    settings: dict[str, Settings] = {}
    """For an arm's key."""
    inputs: dict[str, tuple[Geometry, ...]] = {}
    """For an arm's key: random values of these shapes replace its floating inputs."""
    swaps: dict[str, Call] = {}
    """For a call's key, what is called in its place."""
    spoil: dict[str, Literal["wrong", "nan"]] = {}
    """For a callee's identity."""


class Repeat(Traced):
    ending: Ending
    samples: dict[Text, tuple[Seconds, ...]] = {}
    """For an arm's key, the seconds of one call in each window."""
    unswapped: bool = False


class SweepPoint(Traced):
    bytes: PositiveInt
    as_scripted: Annotated[tuple[Seconds, ...], Field(min_length=2)]
    fully_flushed: Annotated[tuple[Seconds, ...], Field(min_length=2)]
    """Ratios, one for each round."""


class Sweep(Traced):
    points: tuple[SweepPoint, ...]
