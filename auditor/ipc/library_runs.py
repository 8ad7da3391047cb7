"""What the judge asks of a worker that runs a test, and what that worker says it saw."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.ipc.traces import Place, Text, Traced

RUNNING_MODULE = "kaudit.auditor.worker.library.running"
MOST_PAIRS = 64
MOST_SHRINKING = 3

Precision = Literal["float64", "float32", "float16", "bfloat16"]


class Case(Traced):
    """One way to run a test. The same in every worker."""

    test: str
    """As pytest names it, without parameters."""
    dtype: Precision | None = None
    """Chosen among the test's parameters where they offer it, and forced on its inputs where they do not."""
    forced: bool = False
    """Forced even though no parameter is a dtype."""
    start: int = 0
    """How many of its smallest sizes are passed over."""
    changes: tuple[int, ...] = ()
    """Which of its variations are applied to its smallest parameters."""
    shrinking: int = 0
    """0 keeps the test's own sizes, and 1 keeps what they are multiples of."""


class Request(Traced):
    case: Case
    values: Recipe
    """Its seed replaces those that the test sets."""
    effort: int = 1
    """Multiplies the limits on one run."""
    wanted: tuple[tuple[Text, int], ...] | None = None
    """For the reference: the key of each comparison and its operand. Otherwise the kernel's sides are found."""
    launches: bool = True
    wide: Precision | None = None
    """For the oracle: what everything is computed in."""
    grid: Precision = "float32"
    """For the oracle: what its inputs are rounded to."""
    locates: bool = False
    """Whether to find each pair's `departure`."""


class Pair(Traced):
    """Two tensors that a test compares, of which just one came from the library's kernel."""

    key: Text
    side: Literal[0, 1]
    """The kernel's operand."""
    place: Place | None
    """Where the test compares them."""
    store: Place | None
    """The last store that had a part in the kernel's side."""
    departure: Place | None = None
    """The first statement above that store whose values torch did not compute too."""
    precision: Precision
    """The coarsest type on the reference's side."""
    backward: bool
    rejected: bool
    """The test's own assertion failed."""


class Seen(Traced):
    outcome: Literal["ran", "too-large", "skipped", "failed"]
    message: Text = ""
    parameters: Text = ""
    variations: NonNegativeInt = 0
    takes_dtype: bool = False
    shrunk: bool = False
    retyped: bool = False
    """Whether its sizes, and its dtype, are other than the test's own."""
    op: Text = ""
    """What the test called to launch its first kernel."""
    kernels: Annotated[tuple[Place, ...], Field(max_length=256)] = ()
    files: Annotated[tuple[Text, ...], Field(max_length=256)] = ()
    """Those on the way from the test to its kernels."""
    stray: Place | None = None
    """The first load or store that left its tensor's memory."""
    pairs: Annotated[tuple[Pair, ...], Field(max_length=MOST_PAIRS)] = ()
