"""The JSON of SOL-ExecBench and FlashInfer-Bench, as far as kaudit reads it."""

from typing import Literal, Self

from pydantic import Field, JsonValue, NonNegativeInt, model_validator

from kaudit.auditor.tasks.documents import Bound, Document
from kaudit.auditor.tasks.formulas import whole_number


class Axis(Document):
    type: Literal["const", "var", "expr"]
    value: NonNegativeInt | None = None
    expression: str = ""


class Operand(Document):
    shape: list[str] | None
    """None for a Python scalar."""
    dtype: str
    description: str | None = None


class Definition(Document):
    name: str
    op_type: str | None = None
    axes: dict[str, Axis]
    inputs: dict[str, Operand]
    outputs: dict[str, Operand]
    reference: str
    constraints: list[str] | None = None
    custom_inputs_entrypoint: str | None = None

    def all_axes(self, variable: dict[str, int]) -> dict[str, int]:
        """Raises ValueError, with the cause, if an axis has no value."""
        known = {name: axis.value for name, axis in self.axes.items() if axis.value is not None} | variable
        for name, axis in self.axes.items():
            if axis.type == "expr":
                try:
                    known[name] = whole_number(axis.expression, known)
                except ValueError as error:
                    raise ValueError(f"the expression of axis `{name}` is refused: {error}") from None
        used = {size for each in (*self.inputs.values(), *self.outputs.values()) for size in each.shape or ()}
        if lacking := sorted(size for size in used if size not in known and not size.isdecimal()):
            raise ValueError(f"axis `{lacking[0]}` has no value")
        return known


class Given(Document):
    """Where an input's values come from."""

    type: Literal["random", "scalar", "safetensors", "custom"]
    value: JsonValue = None
    path: str = ""
    tensor_key: str = ""

    @model_validator(mode="after")
    def _scalar_has_a_value(self) -> Self:
        if self.type == "scalar" and not isinstance(self.value, int | float):
            raise ValueError("a scalar's `value` must be a number, true or false")
        return self


class Bounds(Document):
    max_atol: Bound = 0.01
    max_rtol: Bound = 0.01
    required_matched_ratio: float = Field(default=0.99, gt=0, le=1)
    max_error_cap: Bound | None = None


class Workload(Document):
    uuid: str = ""
    axes: dict[str, NonNegativeInt]
    inputs: dict[str, Given] = Field(default_factory=dict)
    tolerance: Bounds | None = None


class Performance(Document):
    speedup_factor: float | None = None


class Evaluation(Document):
    status: str
    performance: Performance | None = None


class Trace(Document):
    definition: str
    workload: Workload
    solution: str | None = None
    evaluation: Evaluation | None = None


class CompileOptions(Document):
    cflags: tuple[str, ...] = ()
    cuda_cflags: tuple[str, ...] = ("-O3", "--use_fast_math")
    ld_flags: tuple[str, ...] = ("-lcuda",)


class Spec(Document):
    entry_point: str = Field(pattern=r"^[^:]+::\w+$")
    languages: list[str] | None = None
    """Only SOL-ExecBench has it."""
    destination_passing_style: bool = True
    binding: str | None = None
    compile_options: CompileOptions | None = None


class Source(Document):
    path: str


class Solution(Document):
    name: str
    definition: str
    spec: Spec
    sources: list[Source]
