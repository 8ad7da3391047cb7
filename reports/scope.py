"""How far an audit's results reach: the inputs that were tried, and the code that none of them ran."""

from collections import Counter
from collections.abc import Iterable, Sequence

from kaudit.auditor.model import Comparison, FuzzCase, ShapeInputs, UnrunCode
from kaudit.reports.figures import count
from kaudit.reports.summary import some_of

UNRUN_KINDS = {
    "code": "no call reached it",
    "error path": "an error path",
    "another device": "for another device",
    "not measured": "on the GPU, where no line can be watched",
}
_TASKS_OWN = "declared"


def fuzz_cases(comparison: Comparison) -> list[FuzzCase]:
    return [case for case in comparison.fuzzing.cases if case.outcome != "skipped"] if comparison.fuzzing else []


def shapes(comparisons: Iterable[Comparison]) -> list[str]:
    """Each with its dtypes. A kernel that did not go through every check has only what its measurements name."""
    found: list[str] = []
    for each in comparisons:
        found += map(_described, each.inputs)
        accuracy = each.numerics.accuracy if each.numerics else ()
        measured = [*(one.shape for one in accuracy), *(timing.shape for timing in each.timings)]
        for shape in measured or [case.shape for case in fuzz_cases(each)]:
            if all(shape != inputs.shape for inputs in each.inputs):
                dtypes = ", ".join(dict.fromkeys(one.dtype for one in accuracy if one.shape == shape))
                label = "the task's own sizes" if shape == _TASKS_OWN else shape
                found.append(f"{label} ({dtypes} output)" if dtypes else label)
    return list(dict.fromkeys(found))


def tried_line(comparisons: Sequence[Comparison], shown: int = 3) -> str:
    """Empty if nothing was."""
    if not (listed := shapes(comparisons)):
        return ""
    cases = sum(len(fuzz_cases(each)) for each in comparisons)
    rest = [count(len(listed) - shown, "more shape")] * (len(listed) > shown)
    return "; ".join([*listed[:shown], *rest, *[count(cases, "fuzz case")] * bool(cases)])


def unrun(comparisons: Iterable[Comparison]) -> list[UnrunCode]:
    """Changed lines lead, and then code that a call could have reached."""
    spans = dict.fromkeys(span for each in comparisons if each.coverage for span in each.coverage.unrun)
    return sorted(spans, key=lambda span: (not span.changed, list(UNRUN_KINDS).index(span.kind)))


def place(span: UnrunCode) -> str:
    return f"{span.path}:{span.first}" + f"-{span.last}" * (span.last > span.first)


def unrun_line(comparisons: Iterable[Comparison]) -> str:
    """Empty if every line ran, and also if none was watched."""
    return some_of(
        [f"{place(span)} ({'changed; ' * span.changed}{UNRUN_KINDS[span.kind]})" for span in unrun(comparisons)]
    )


def _described(inputs: ShapeInputs) -> str:
    kinds = [f"{number} {kind} tensors" if number > 1 else kind for kind, number in Counter(inputs.tensors).items()]
    tensors = some_of(kinds, 4) or "no tensor"
    if inputs.shape == _TASKS_OWN:
        return tensors
    names_dtypes = all(each.partition("[")[0] in inputs.shape for each in inputs.tensors)
    return inputs.shape if names_dtypes else f"{inputs.shape} ({tensors})"
