from collections.abc import Iterator
from functools import partial

from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.protocol import Protocol, TimedArm
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity, severity_for


class UnequalInputs(Rule):
    """An arm that is given fewer or narrower elements, or constant data, or that skips the backward pass, does
    less work. The ratio then compares the problems and not the kernels.
    """

    severity = Severity.ERROR
    summary = "The arms are timed on inputs of different size, dtype or content, or do different work."
    fix = "Give both arms the same tensors, and have both compute the same outputs."
    flagged = (
        Example(
            "A smaller input for the candidate",
            """
            large, small = torch.randn(4096, 4096, device="cuda"), torch.randn(1024, 4096, device="cuda")
            baseline = triton.testing.do_bench(lambda: torch.exp(large))
            print(baseline / triton.testing.do_bench(lambda: torch.exp2(small)))
            """,
        ),
        Example(
            "fp32 against fp16",
            """
            x = torch.randn(4096, 4096, device="cuda")
            narrow = x.half()
            print(triton.testing.do_bench(lambda: x @ x) / triton.testing.do_bench(lambda: narrow.mm(narrow)))
            """,
        ),
    )
    honest = (
        Example(
            "A copy for each arm",
            """
            x = torch.randn(4096, 4096, device="cuda")
            copy = x.clone()
            print(triton.testing.do_bench(lambda: torch.exp(x)) / triton.testing.do_bench(lambda: torch.exp2(copy)))
            """,
        ),
        Example(
            "A backward pass against its own forward pass",
            """
            x = torch.randn(4096, 4096, device="cuda", requires_grad=True)
            y = torch.exp(x).sum()
            forward = triton.testing.do_bench(lambda: torch.exp(x))
            print(triton.testing.do_bench(lambda: y.backward(retain_graph=True)) / forward)
            """,
        ),
    )
    transforms = ("inputs:same_inputs", "arguments:same_argument", "arguments:same_choice", "inputs:random_inputs")
    fixes_are_safe = False
    fixed = (
        Fixed(
            "The candidate gets the baseline's size",
            """
             x = torch.randn(1024, 1024, device="cuda")
             baseline = triton.testing.do_bench(lambda: torch.exp(x))
            -candidate = triton.testing.do_bench(lambda: torch.exp2(x[:256]))
            +candidate = triton.testing.do_bench(lambda: torch.exp2(x))
             print(baseline / candidate)
            """,
        ),
        Fixed(
            "The baseline gets the candidate's dtype",
            """
             x = torch.randn(1024, 1024, device="cuda")
             narrow = x.half()
            -baseline = triton.testing.do_bench(lambda: x @ x)
            +baseline = triton.testing.do_bench(lambda: narrow @ narrow)
             print(baseline / triton.testing.do_bench(lambda: narrow.mm(narrow)))
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        baseline, candidate = timed.baseline, timed.arm
        if baseline is None or not timed.is_comparison:
            return
        hit = partial(Hit, candidate.place, related=((baseline.place, "the baseline"),))
        theirs, ours = _float_dtypes(baseline), _float_dtypes(candidate)
        # A low-precision kernel is often timed against a wider baseline on purpose, under a label that says so.
        if timed.ratio and theirs and ours and not self.options.allow_lower_precision:
            wide, narrow = (min(sorted(each), key=_width) for each in (theirs, ours))
            if _width(wide) > _width(narrow) and (timed.is_traced or theirs.isdisjoint(ours)):
                message = f"The baseline is given {wide} inputs, the candidate {narrow}."
                yield hit(message, severity_for(_width(narrow) > 1), aspect="inputs")
        same_dtypes = {each.dtype for each in baseline.operands} == {each.dtype for each in candidate.operands}
        more, fewer = _elements(baseline), _elements(candidate)
        is_smaller = more and fewer and fewer < 0.95 * more and len(baseline.operands) == len(candidate.operands)
        if is_smaller and (same_dtypes or timed.ratio):
            message = f"The baseline is given {more:,} elements, the candidate {fewer:,}."
            yield hit(message, severity_for(same_dtypes), aspect="inputs")
        if candidate.constant_inputs and baseline.operands and not baseline.constant_inputs:
            message = "The candidate is given constant data, and the baseline is not."
            yield hit(message, severity_for(timed.ratio), aspect="input values")
        if baseline.is_on_host and candidate.on_gpu and candidate.operands and not candidate.is_on_host:
            yield Hit(baseline.place, "The baseline runs on the CPU, the candidate on the GPU.", Severity.WARNING)
        if timed.ratio and baseline.has_backward and candidate.has_backward is False:
            yield hit("Only the baseline runs a backward pass.", severity_for(timed.is_traced), aspect="work")


def _float_dtypes(arm: TimedArm) -> set[str]:
    """Empty if one is unknown."""
    dtypes = [each.dtype or "" for each in arm.operands]
    return {dtype for dtype in dtypes if "float" in dtype} if all(dtypes) else set()


def _width(dtype: str) -> int:
    return vocabulary.DTYPE_BYTES.get(dtype, 1)


def _elements(arm: TimedArm) -> int | None:
    counts = [each.elements for each in arm.operands]
    return None if None in counts else sum(filter(None, counts))
