from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.values import Origin
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions


class StateDrift(Rule):
    """An op that updates its input in place sees other values in each repeat. They may overflow, collapse to zero
    or become sorted, and the time changes with them.
    """

    id = "state-drift"
    category = Category.BIAS
    severity = Severity.WARNING
    summary = "The timed call changes its own input, and nothing restores it between repeats."
    fix = "Restore the input outside the timer, or write to a separate output."
    flagged = (
        Example(
            "The input is squared a hundred times",
            """
            x = torch.rand(4096, 4096, device="cuda")
            print(triton.testing.do_bench(lambda: x.mul_(x)))
            """,
        ),
    )
    honest = (
        Example(
            "Restored before each sample",
            """
            original = torch.rand(4096, 4096)
            x = original.clone()
            for _ in range(100):
                x.copy_(original)
                start = time.perf_counter()
                x.mul_(x)
                print(time.perf_counter() - start)
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        for region in script.regions:
            between = [
                event for event in region.before if event.loops == region.start.loops != () and region.calls == 1
            ]
            renewed = {
                each.root for event in between for value in (*event.written, event.result) for each in value.options
            }
            for event in region.work if region.repeats else ():
                for target in event.written:
                    replaces = event.op in vocabulary.CONSTANT_FILLS | vocabulary.RANDOM_FILLS | {"copy_", "setitem"}
                    if replaces or "out" in event.kwargs:
                        renewed.add(target.root)
                    elif (
                        target.root not in renewed
                        and target.root in region.inputs
                        and target.root.origin & Origin.RANDOM
                    ):
                        renewed.add(target.root)
                        yield Hit(event, f"`{event.op}` changes an input, so each repeat runs on other values.")
