from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.values import Origin
from kaudit.auditor.source.flow.vocabulary import words
from kaudit.auditor.source.timing.regions import Region
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions
from kaudit.rules.wording import severity_for


class SetupInsideTimer(Rule):
    """Building a module, drawing inputs, compiling and copying to the device are not part of the op. Charged to the
    baseline alone they inflate the ratio; charged to every arm they hide the differences.
    """

    id = "setup-inside-timer"
    category = Category.BIAS
    severity = Severity.ERROR
    summary = "Set-up work is timed together with the op."
    fix = "Build modules and inputs before the clock starts."
    flagged = (
        Example(
            "The baseline builds its module on every call",
            """
            x = torch.randn(1024, 1024, device="cuda")
            baseline = triton.testing.do_bench(lambda: torch.nn.LayerNorm(1024, device="cuda")(x))
            print(baseline / triton.testing.do_bench(lambda: F.layer_norm(x, (1024,))))
            """,
        ),
        Example(
            "The baseline copies its input from the host",
            """
            host = torch.randn(1024, 1024)
            x = host.cuda()
            baseline = triton.testing.do_bench(lambda: torch.exp(host.cuda()))
            print(baseline / triton.testing.do_bench(lambda: torch.exp2(x)))
            """,
        ),
    )
    honest = (
        Example(
            "Allocating the output, which every caller must do",
            """
            x = torch.randn(1024, 1024, device="cuda")
            print(triton.testing.do_bench(lambda: torch.exp(x, out=torch.empty_like(x))))
            """,
        ),
        Example(
            "An autotuner, which times only when its cache misses",
            """
            best = {}

            def tune(key, variants):
                if key not in best:
                    start = time.perf_counter()
                    times = {variant: variant(torch.randn(1024, 1024)) for variant in variants}
                    print("tuned in", time.perf_counter() - start)
                    best[key] = min(times, key=times.get)
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        setups = {region: _setup(region) for region in script.regions}
        for region, found in setups.items():
            if found:
                one_sided = any(pair.baseline is region and not setups[pair.candidate] for pair in script.ratios)
                message = f"{found[1]} inside the timer{' of the baseline only' * one_sided}."
                yield Hit(found[0], message, severity_for(one_sided))


def _setup(region: Region) -> tuple[Event, str] | None:
    for event in region.inside:
        # What is done on a condition inside the timed code is usually done once.
        if len(event.guards) > len(region.start.guards):
            continue
        if (
            event.action is Action.HOST
            and event.name.startswith("torch.nn.")
            and event.op in vocabulary.MATRIX_OPS | _NORMS
        ):
            return event, f"`{event.op}` is built"
        if event in region.drawn_inside:
            return event, f"Inputs are drawn with `{event.op}`"
        uploads = event.op in ("cuda", "to") and event.result.origin & Origin.GPU and event.receiver in region.inputs
        if (
            uploads
            and event.receiver
            and not event.receiver.origin & (Origin.GPU | Origin.UNKNOWN)
            and len(region.work) > 1
        ):
            return event, "An input is copied to the device"
    return None


_NORMS = words("LayerNorm RMSNorm GroupNorm BatchNorm1d BatchNorm2d BatchNorm3d Embedding")
