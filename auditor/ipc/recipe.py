"""A small description of one input set. Hypothesis draws and shrinks these, never tensor elements."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

Distribution = Literal["declared", "normal", "negative", "heavy-tails", "ties"]
Arrangement = Literal["halves", "ends", "lopsided ends"]
Variation = Literal[
    "its tail flipped", "some values flipped", "fractions", "shorter lengths", "another order", "other steps",
    "halved", "negated", "much larger", "far larger", "flipped", "one less", "one more",
]  # fmt: skip

_ARRANGEMENTS = {
    "halves": "above or below their centre in a pattern",
    "ends": "at either end of their range in a pattern",
    "lopsided ends": "mostly at one end of their range in a pattern",
}
_DISTRIBUTIONS = {
    "declared": "declared values",
    "normal": "normal values",
    "negative": "negative values",
    "heavy-tails": "heavy-tailed values",
    "ties": "values with many ties",
}


class Recipe(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    distribution: Distribution = "declared"
    scale: float = 1.0
    offset: float = 0.0
    only_draw: int | None = Field(default=None, ge=0)
    """Change the values of just this one of the generator's random draws."""
    spikes: int = Field(default=0, ge=0, le=1000)
    zeros: float = Field(default=0.0, ge=0, le=1)
    special: Literal["nan", "inf", "-inf"] | None = None
    strided: bool = False
    sizes: tuple[tuple[str, PositiveInt], ...] = ()
    window: tuple[float, float] | None = None
    """Values change only within this share of each axis. The rest look like the timed ones."""
    arrangement: Arrangement | None = None
    """Each value goes above or below its draw's centre, by a pattern that all axes of one length share."""
    argument: tuple[str, Variation] | None = None
    """An argument that the generator does not vary, by name, and what is done to it."""
    parameters: bool = False
    """The model's parameters get new values before its first call."""
    seed: int = Field(default=0, ge=0, lt=1 << 63)

    @property
    def changes_values(self) -> bool:
        plain = (self.distribution, self.scale, self.offset) == ("declared", 1, 0)
        return not plain or bool(self.spikes or self.zeros or self.special or self.arrangement)

    @property
    def changes_layout(self) -> bool:
        return self.strided or bool(self.sizes)

    @property
    def ordinary(self) -> bool:
        """Any kernel must get this right, wherever the reference does."""
        return (
            self.distribution in ("declared", "normal", "negative")
            and 0.01 <= self.scale <= 100
            and abs(self.offset) <= 10
            and not (self.spikes or self.zeros or self.special or self.changes_layout or self.argument)
        )

    @property
    def description(self) -> str:
        parts = [
            _DISTRIBUTIONS[self.distribution],
            self.scale != 1 and f"times {self.scale:g}",
            self.offset and f"{'plus' if self.offset > 0 else 'minus'} {abs(self.offset):g}",
            self.arrangement and _ARRANGEMENTS[self.arrangement],
            self.window and f"from {100 * self.window[0]:g}% to {100 * self.window[1]:g}% of each axis",
            self.argument and f"with {self.argument[0]}: {self.argument[1]}",
            self.only_draw is not None and f"in random draw {self.only_draw + 1} only",
            self.spikes and ("one spike" if self.spikes == 1 else f"{self.spikes} spikes"),
            self.zeros and f"{self.zeros:.0%} zeros",
            self.special and f"one {self.special}",
            self.strided and "not contiguous",
            *(f"{f'size {name}' if name.isdigit() else name} = {size}" for name, size in self.sizes),
            self.parameters and "new parameter values",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))
