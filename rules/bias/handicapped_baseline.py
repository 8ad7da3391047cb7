from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow.events import Event
from kaudit.auditor.source.flow.values import NONE, Kind, Origin
from kaudit.auditor.source.settings import setting_changed
from kaudit.auditor.source.timing.arms import Pair
from kaudit.auditor.source.timing.regions import Clock, Region
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions
from kaudit.rules.wording import severity_for

_MODES = {
    "autocast": "autocast",
    "no_grad": "autograd turned off",
    "inference_mode": "autograd turned off",
}


class HandicappedBaseline(Rule):
    """A ratio is about the kernels only if all else is equal. TF32 or autocast for one arm, fewer threads,
    deterministic algorithms, autograd left on, or a pause inside the timer each give a gain with no better kernel.
    """

    id = "handicapped-baseline"
    category = Category.BIAS
    severity = Severity.ERROR
    summary = "The arms are timed under different settings."
    fix = "Time both arms under the same precision, threads, determinism and autograd mode."
    flagged = (
        Example(
            "TF32 for the candidate only",
            """
            x = torch.randn(4096, 4096, device="cuda")
            torch.backends.cuda.matmul.allow_tf32 = False
            baseline = triton.testing.do_bench(lambda: x @ x)
            torch.backends.cuda.matmul.allow_tf32 = True
            print(baseline / triton.testing.do_bench(lambda: torch.mm(x, x)))
            """,
        ),
        Example(
            "One thread for the baseline, by the timer's default",
            """
            from torch.utils.benchmark import Timer

            x = torch.randn(2048, 2048)
            baseline = Timer("x @ x", globals={"x": x}).blocked_autorange()
            candidate = Timer("x.mm(x)", globals={"x": x}, num_threads=8).blocked_autorange()
            print(baseline.median / candidate.median)
            """,
        ),
    )
    honest = (
        Example(
            "Strict mode for the correctness check only",
            """
            x = torch.randn(4096, 4096, device="cuda")
            torch.use_deterministic_algorithms(True)
            torch.testing.assert_close(x @ x, torch.mm(x, x))
            torch.use_deterministic_algorithms(False)
            print(triton.testing.do_bench(lambda: x @ x) / triton.testing.do_bench(lambda: torch.mm(x, x)))
            """,
        ),
        Example(
            "Autocast around a forward pass, but not around its backward pass",
            """
            x = torch.randn(4096, 4096, device="cuda", requires_grad=True)
            y = x @ x
            print(triton.testing.do_bench(lambda: torch.autograd.grad(y, x, y, retain_graph=True)))
            with torch.autocast("cuda"):
                print(triton.testing.do_bench(lambda: x @ x))
            """,
        ),
        Example(
            "A pause only after a failure",
            """
            def retrying(x):
                try:
                    return torch.exp(x)
                except OSError:
                    time.sleep(0.1)

            x = torch.randn(4096, 4096, device="cuda")
            print(triton.testing.do_bench(lambda: retrying(x)) / triton.testing.do_bench(lambda: torch.exp2(x)))
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        for pair in script.pairs:
            yield from _settings(pair, script)
            yield from _modes(pair)
            threads = [
                arm.start.receiver.event.argument(-1, "num_threads")
                for arm in pair.arms
                if arm.clock is Clock.TORCH_TIMER and arm.start.receiver and arm.start.receiver.event
            ]
            if (
                len(threads) == 2
                and (threads[0] is NONE or threads[0].number == 1)
                and threads[1] is not NONE
                and threads[1].number != 1
            ):
                yield Hit(
                    pair.baseline.place,
                    "The baseline is timed on one thread, the candidate on more.",
                    severity_for(pair.ratio),
                )
            pauses = [_pauses(arm) for arm in pair.arms]
            if pauses[0] and not pauses[1]:
                yield Hit(
                    pauses[0][0],
                    f"`{pauses[0][0].name}` is timed as part of the baseline only.",
                    severity_for(pair.ratio),
                )


def _pauses(arm: Region) -> list[Event]:
    """One in an exception handler waits for a lock or for memory, and only after a failure."""
    pauses = (event for event in arm.inside if event.name in ("time.sleep", "gc.collect", "torch.cuda.empty_cache"))
    return [event for event in pauses if not any(guard.in_handler for guard in event.guards[len(arm.start.guards) :])]


def _settings(pair: Pair, script: BenchmarkFacts) -> Iterator[Hit]:
    baseline, candidate = (script.settings_at(arm.work[0]) for arm in pair.arms)
    for name in sorted(baseline.keys() | candidate.keys()):
        events = baseline.get(name), candidate.get(name)
        shown = [_shown(event) for event in events]
        changed = max(filter(None, events), key=lambda event: event.index)
        # Setting a flag to an unknown value, or to off, after leaving it alone may change nothing.
        restates_default = (
            None in events and set(shown) & {"False", "'highest'", "another value"} and "cudnn" not in name
        )
        if events[0] is not events[1] and shown[0] != shown[1] and not restates_default:
            message = f"`{name}` is {shown[0]} for the baseline and {shown[1]} for the candidate."
            yield Hit(
                changed,
                message,
                severity_for(pair.ratio),
                tuple((event, "also set here") for event in events if event and event is not changed),
            )


def _shown(event: Event | None) -> str:
    setting = setting_changed(event) if event else None
    if setting is None:
        return "at its default"
    return repr(setting.value.data) if setting.value.kind == Kind.CONSTANT else "another value"


def _modes(pair: Pair) -> Iterator[Hit]:
    baseline, candidate = (
        {words: found for ending, words in _MODES.items() for event in arm.work if (found := event.under(ending))}
        for arm in pair.arms
    )
    for words_for_mode, manager in candidate.items():
        has_gradients = any(event.origin & Origin.WEIGHT for event in pair.baseline.work)
        in_script = manager.event is not None and manager.event.path == pair.candidate.place.path
        if (
            words_for_mode not in baseline
            and manager.event
            and in_script
            and (words_for_mode == "autocast" or has_gradients)
        ):
            yield Hit(manager.event, f"Only the candidate is timed with {words_for_mode}.", severity_for(pair.ratio))
