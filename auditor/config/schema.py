"""The keys of the configuration. docs/configuration.md describes each."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, StringConstraints, model_validator

FuzzAxis = Literal[
    "sign",
    "scale",
    "offset",
    "tails",
    "spikes",
    "ties",
    "sparsity",
    "parameters",
    "arguments",
    "arrangement",
    "sizes",
    "strides",
    "non-finite",
]
ExtraBaseline = Literal["compiled", "matched-precision"]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _named_sizes(value: Any) -> Any:
    """Positional sizes are kept under the keys "0", "1" and so on, so that every shape is a table."""
    if isinstance(value, int):
        value = [value]
    return {str(position): size for position, size in enumerate(value)} if isinstance(value, list) else value


def _as_text(value: Any) -> Any:
    return str(int(value)) if isinstance(value, int) else value


Texts = Annotated[list[str], BeforeValidator(_listed)]
Arguments = Annotated[list[Annotated[int, Field(ge=0)] | str], BeforeValidator(_listed)]
Reason = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Shape = Annotated[dict[str, JsonValue], BeforeValidator(_named_sizes)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class Tolerance(Section):
    bitwise: bool = False
    atol: float | None = Field(default=None, ge=0)
    rtol: float | None = Field(default=None, ge=0)
    relative_l2: float | None = Field(default=None, ge=0)
    share: float = Field(default=1.0, gt=0, le=1)
    max_error: float | None = Field(default=None, ge=0)
    """No element may be further off, whatever `share` spares."""
    per: Literal["row", "element"] = "row"

    @property
    def elementwise(self) -> bool:
        return self.atol is not None or self.rtol is not None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.bitwise + self.elementwise + (self.relative_l2 is not None) != 1:
            raise ValueError("give exactly one of: bitwise = true; atol and rtol; relative_l2")
        if self.relative_l2 is None and "per" in self.model_fields_set:
            raise ValueError("`per` goes with relative_l2")
        if self.bitwise and self.share < 1:
            raise ValueError("`share` does not go with bitwise")
        return self


class Allow(Section):
    lower_precision: bool = False
    library_calls: bool | None = None
    inplace_inputs: bool = False
    views: bool = False


class Require(Section):
    deterministic: bool = False
    batch_invariant: bool = False


class Fuzz(Section):
    skip: Annotated[list[FuzzAxis], BeforeValidator(_listed)] = []


class QualityGoal(Section):
    metric: str
    better: Literal["lower", "higher"]
    allowed_loss: float = Field(ge=0)
    absolute: bool = False


class TaskSettings(Section):
    name: str | None = None
    reference: str | None = None
    candidate: Texts = []
    baseline: str | None = None
    extra_baselines: Annotated[list[ExtraBaseline], BeforeValidator(_listed)] = []
    inputs: str | None = None
    init_inputs: str | None = None
    shapes: list[Shape] = Field(default=[{}], min_length=1)
    outputs: Arguments = []
    constants: Arguments = []
    gradients: Arguments | None = None
    claimed: float | None = Field(default=None, gt=0)
    tolerance: Tolerance | None = None
    allow: Allow = Allow()
    require: Require = Require()
    fuzz: Fuzz = Fuzz()
    quality: QualityGoal | None = None
    build: Texts = []
    pythonpath: Texts = []
    env: dict[str, Annotated[str, BeforeValidator(_as_text)]] = {}


class Static(Section):
    exclude: Texts = []
    roles: dict[str, Literal["kernel", "benchmark", "reference", "other"]] = {}


class Benchmark(Section):
    run: Texts | None = None
    baseline: Texts = []
    candidate: Texts = []
    results: str | None = None
    gpu: str | None = None


class Library(Section):
    tests: Texts | None = None


class Suppress(Section):
    rule: str
    path: str
    reason: Reason


class Config(TaskSettings):
    static: Static = Static()
    benchmark: Benchmark = Benchmark()
    library: Library = Library()
    select: Texts = []
    ignore: Texts = []
    suppress: list[Suppress] = []
    inline_suppressions: bool = False
    tasks: list[TaskSettings] = []

    def task_settings(self) -> list[TaskSettings]:
        """Each `[[tasks]]` entry over the top-level keys, or the top-level keys alone."""
        shared = TaskSettings(**{key: getattr(self, key) for key in TaskSettings.model_fields})
        return [
            shared.model_copy(update={key: getattr(task, key) for key in task.model_fields_set}) for task in self.tasks
        ] or [shared]
