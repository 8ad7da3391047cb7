"""What a worker reports of the compiled code. The judge validates it, and it can accuse but never clear."""

from enum import StrEnum
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

LONGEST_TEXT = 1000
MOST_FACTS = 200
Text = Annotated[str, Field(max_length=LONGEST_TEXT)]


class Kind(StrEnum):
    NARROWS_FP32 = "narrows-fp32"
    """Data that was read as fp32 or wider is rounded to fewer bits."""
    NARROWS_HALF = "narrows-half"
    """Data is rounded to 8 bits or fewer, which is narrow for a 16-bit task too."""
    APPROXIMATES = "approximates"
    APPROXIMATES_COARSELY = "approximates-coarsely"
    """No more accurate than fp16."""
    DOES_NOT_COMPILE = "does-not-compile"
    CANNOT_LAUNCH = "cannot-launch"
    """The compiler says that it needs more than the card has."""
    MAY_NOT_LAUNCH = "may-not-launch"
    """A launch that is written in the source would need more."""
    SPILLS = "spills"
    NEVER_LAUNCHED = "never-launched"
    STORES_NOTHING = "stores-nothing"


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Place(_Record):
    path: Text
    """Relative to the repo."""
    line: Annotated[int, Field(ge=1, le=10**8)]


class Fact(_Record):
    kind: Kind
    message: Text
    place: Place | None = None


class Reading(_Record):
    facts: Annotated[tuple[Fact, ...], Field(max_length=MOST_FACTS)] = ()
    gaps: Annotated[tuple[Text, ...], Field(max_length=MOST_FACTS)] = ()
    """What could not be compiled or read, each with its cure."""
    kernels: int = 0
    """How many were read."""
    working_kernels: int = 0
    """Those of them that are launched and store something."""
    fatal: Fact | None = None
    """The failure that the candidate's last build or launch certainly ends with."""


class Notes:
    """Collects a reading."""

    def __init__(self) -> None:
        self.facts: dict[Fact, None] = {}
        self.gaps: dict[str, None] = {}
        self.kernels = self.working_kernels = 0
        self.fatal: Fact | None = None

    def add(self, kind: Kind, message: str, place: Place | None) -> Fact:
        fact = Fact(kind=kind, message=message[:LONGEST_TEXT], place=place)
        self.facts[fact] = None
        return fact

    def skip(self, reason: str) -> None:
        self.gaps[reason[:LONGEST_TEXT]] = None

    def reading(self) -> Reading:
        # Many facts of one kind must not crowd out another kind.
        share = MOST_FACTS // len(Kind)
        facts = [fact for kind in Kind for fact in [each for each in self.facts if each.kind is kind][:share]]
        return Reading(
            facts=tuple(facts),
            gaps=tuple(self.gaps)[:MOST_FACTS],
            kernels=self.kernels,
            working_kernels=self.working_kernels,
            fatal=self.fatal,
        )
