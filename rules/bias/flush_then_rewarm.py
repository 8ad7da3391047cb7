import math
from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import WORK, Action, Event
from kaudit.auditor.source.flow.tensors import size_in_bytes
from kaudit.auditor.source.timing.regions import Clock, Region
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions
from kaudit.rules.wording import severity_for


class FlushThenRewarm(Rule):
    """Whatever touches the inputs last decides whether they are in cache. Making, copying or reading them after the
    flush loads them straight back.
    """

    id = "flush-then-rewarm"
    category = Category.BIAS
    severity = Severity.WARNING
    summary = "The inputs are touched between the flush and the start of the clock."
    fix = "Prepare the inputs first and flush last."
    flagged = (
        Example(
            "Fresh values after the flush",
            """
            x, scratch = torch.empty(1024, 1024), torch.empty(64 << 20)
            for _ in range(100):
                scratch.zero_()
                x.normal_()
                start = time.perf_counter()
                torch.softmax(x, -1)
                print(time.perf_counter() - start)
            """,
        ),
        Example(
            "Inputs made inside the callable of a helper that flushes",
            """
            def step():
                x = torch.randn(1024, 1024, device="cuda")
                return torch.softmax(x, -1)

            print(triton.testing.do_bench(step))
            """,
        ),
    )
    honest = (
        Example(
            "Fresh values before the flush",
            """
            x, scratch = torch.empty(1024, 1024), torch.empty(64 << 20)
            for _ in range(100):
                x.normal_()
                scratch.zero_()
                start = time.perf_counter()
                torch.softmax(x, -1)
                print(time.perf_counter() - start)
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        warmers = {region: _warmer(region) for region in script.regions}
        for region, event in warmers.items():
            if event:
                one_sided = any(
                    arm is region and other.flushes and not warmers[other]
                    for pair in script.ratios
                    for arm, other in pair.both_ways
                )
                message = f"`{event.op}` brings an input of {region.label} back into the cache after the flush."
                yield Hit(event, message, severity_for(one_sided))


def _warmer(region: Region) -> Event | None:
    if region.clock in (Clock.DO_BENCH, Clock.UNSEEN):
        return next(iter(region.drawn_inside), None)
    flushed_at = max((flush.event.index for flush in region.flushes), default=math.inf)
    inputs = {value for value in region.inputs if (size_in_bytes(value) or math.inf) >= 2**16}
    for event in region.before:
        makes_data = event.action is Action.ALLOCATE and event.op not in vocabulary.UNINITIALISED
        if (
            event.index > flushed_at
            and (makes_data or event.action in WORK)
            and event.op not in vocabulary.CONSTANT_FILLS
        ):
            touched = {each.root for value in (*event.operands, event.result) for each in value.options}
            if touched & inputs and event.op not in vocabulary.CONSTANT_FACTORIES:
                return event
    return None
