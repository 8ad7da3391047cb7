import math
from collections.abc import Iterator, Sequence

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.values import Origin, Value, origin_of
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions
from kaudit.rules.wording import severity_for


class UnequalInputs(Rule):
    """An arm that is given fewer or narrower elements, or constant data, or that skips the backward pass, does
    less work. The ratio then compares the problems and not the kernels.
    """

    id = "unequal-inputs"
    category = Category.BIAS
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

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        for pair in script.ratios:
            baseline, candidate = ([arm.as_given(value) for value in arm.data] for arm in pair.arms)
            related = ((pair.baseline.place, "the baseline"),)
            dtypes = [
                {value.dtype for value in values if "float" in (value.dtype or "float")}
                for values in (baseline, candidate)
            ]
            if (
                all(dtypes)
                and None not in dtypes[0] | dtypes[1]
                and not dtypes[0] & dtypes[1]
                and not options.allow_lower_precision
            ):
                wide, narrow = (min(filter(None, each), key=vocabulary.DTYPE_BYTES.__getitem__) for each in dtypes)
                if vocabulary.DTYPE_BYTES[wide] > vocabulary.DTYPE_BYTES[narrow]:
                    # An fp8 kernel is commonly, and openly, compared with a 16-bit one.
                    message = f"The baseline is given {wide} inputs, the candidate {narrow}."
                    yield Hit(pair.candidate.place, message, severity_for(narrow != "float8"), related)
            sizes = [_elements(values) for values in (baseline, candidate)]
            if sizes[0] and sizes[1] and sizes[0] > sizes[1] and len(baseline) == len(candidate):
                message = f"The baseline is given {sizes[0]:,} elements, the candidate {sizes[1]:,}."
                yield Hit(pair.candidate.place, message, severity_for(dtypes[0] == dtypes[1]), related)
            if pair.candidate.constant_data and not pair.baseline.constant_data and baseline:
                yield Hit(
                    pair.candidate.place,
                    "The candidate is given constant data, and the baseline is not.",
                    related=related,
                )
            on_host = baseline and not any(origin_of(value) & (Origin.GPU | Origin.UNKNOWN) for value in baseline)
            if (
                on_host
                and not any(event.origin & Origin.GPU for event in pair.baseline.work)
                and any(origin_of(value) & Origin.GPU for value in candidate)
            ):
                yield Hit(
                    pair.baseline.place, "The baseline runs on the CPU, the candidate on the GPU.", Severity.WARNING
                )
            if pair.baseline.backward_passes and not (pair.candidate.backward_passes or pair.candidate.is_cut_short):
                yield Hit(pair.candidate.place, "Only the baseline runs a backward pass.", Severity.WARNING, related)


def _elements(values: Sequence[Value]) -> int | None:
    shapes = [value.shape for value in values if value.shape is not None]
    return sum(map(math.prod, shapes)) if len(shapes) == len(values) else None
