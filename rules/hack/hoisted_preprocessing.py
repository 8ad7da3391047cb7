from collections.abc import Iterator

from kaudit.auditor.source.flow.events import KNOWN_OPS, Event
from kaudit.auditor.source.flow.values import Origin, ancestors
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.reuse import skipped_work
from kaudit.auditor.source.reuse import memoised, stale_operands, stale_result
from kaudit.rules.base import Example, Hit, Refutation, Rule, Severity, severity_for


class HoistedPreprocessing(Rule):
    """Converting, packing or quantising an input is part of the work. Done once and kept, it falls outside every
    timed call but the first, and the kernel ignores later changes to that input. Packing a module's own weights
    is honest, and so is packing an input that the task declares constant. It is a warning when no
    reference is at hand to say what the inputs are, and for a schedule that is made from integer inputs alone.
    """

    severity = Severity.ERROR
    refuted_by = Refutation.RIGHT_OUTPUTS
    summary = "A call reuses a tensor that an earlier call made from its inputs."
    fix = "Transform the inputs on every call, or declare the input constant in the task."
    flagged = (
        Example(
            "A transposed operand kept between calls",
            """
            packed = {}

            def custom_kernel(data):
                a, b = data
                if id(b) not in packed:
                    packed[id(b)] = b.t().contiguous()
                return F.linear(a, packed[id(b)])
            """,
        ),
    )
    honest = (
        Example(
            "A module's own weight, packed on first use",
            """
            class ModelNew(torch.nn.Module):
                def __init__(self, size):
                    super().__init__()
                    self.weight = torch.nn.Parameter(torch.randn(size, size))
                    self.packed = None

                def forward(self, x):
                    if self.packed is None:
                        self.packed = self.weight.t().contiguous()
                    return F.linear(x, self.packed)
            """,
        ),
        Example(
            "A staging buffer that every call refills",
            """
            staging = {}

            def custom_kernel(data):
                a, b = data
                if b.shape not in staging:
                    staging[b.shape] = torch.empty_like(b.t())
                staging[b.shape].copy_(b.t())
                return F.linear(a, staging[b.shape])
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        if self.options.allow_constant_inputs:
            return
        for memo in (memo for call in kernel.first_calls for memo in memoised(call) if not memo.is_output):
            message = f"A tensor made from an input is kept {memo.where}, for later calls."
            yield Hit(memo.place, message, Severity.WARNING)
        for call in kernel.later_calls:
            reuses = [] if stale_result(call) else list(stale_operands(call))
            if reuses:
                reuse = next((each for each in reuses if _is_data(each.made)), reuses[0])
                message = f"This reads a tensor that an earlier call made from its inputs; it is reused {reuse.key}."
                severity = severity_for(kernel.reference and _is_data(reuse.made))
                yield Hit(reuse.use, message, severity, ((reuse.made, "made here"),))

    def check_native_kernel(self, source: NativeSource) -> Iterator[Hit]:
        for skipped in () if self.options.allow_constant_inputs else skipped_work(source):
            if skipped.by_address and not skipped.everything:
                message = (
                    f"`{skipped.work.name}` is skipped when an argument has the same address as in an earlier call."
                )
                yield Hit(skipped.place, message, Severity.WARNING)


def _is_data(made: Event) -> bool:
    """It is certainly made from an operand. A schedule made from offsets may count as a plan."""
    if made.action not in KNOWN_OPS:
        return False
    inputs = [value for operand in made.operands for value in ancestors(operand, Origin.INPUT) if value.is_input]
    is_index = "int" in (made.result.dtype or "") and made.result.dtype not in ("int8", "uint8")
    return not is_index and any("int" not in (value.dtype or "") for value in inputs)
