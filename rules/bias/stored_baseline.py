from collections.abc import Iterator

from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import Event
from kaudit.auditor.source.flow.values import Origin, ancestors, origin_of
from kaudit.rules.base import Example, Hit, Rule, Severity

_UNIT_FACTORS = {10.0**power for power in range(-12, 13)} | {2.0**power for power in range(41)} | {60.0, 3600.0}
_STARTS_A_PROCESS = ("subprocess.", "os.system")


class StoredBaseline(Rule):
    """A figure from another day was measured on other hardware, drivers or library versions. Dividing by it credits
    the kernel with all of those differences.
    """

    severity = Severity.WARNING
    summary = "The baseline's time is a literal or is read from a file."
    fix = "Time the baseline in the same run."
    flagged = (
        Example(
            "A literal",
            """
            BASELINE_MS = 3.42
            x = torch.randn(1024, 1024, device="cuda")
            print(BASELINE_MS / triton.testing.do_bench(lambda: torch.exp2(x)))
            """,
        ),
        Example(
            "A file",
            """
            x = torch.randn(1024, 1024, device="cuda")
            stored = json.load(open("baseline.json"))["milliseconds"]
            print(stored / triton.testing.do_bench(lambda: torch.exp2(x)))
            """,
        ),
    )
    honest = (
        Example(
            "A throughput",
            """
            x = torch.randn(1024, 1024, device="cuda")
            print(2 * 4 * x.numel() * 1e-6 / triton.testing.do_bench(lambda: torch.exp2(x)))
            """,
        ),
        Example(
            "How many calls fill a time",
            """
            x = torch.randn(1024, 1024, device="cuda")
            for _ in range(int(200.0 / triton.testing.do_bench(lambda: torch.exp2(x)))):
                torch.exp2(x)
            """,
        ),
        Example(
            "A file that a child process has just written",
            """
            import subprocess

            x = torch.randn(1024, 1024, device="cuda")
            subprocess.run(["python", "time_baseline.py", "--output", "baseline.json"])
            fresh = json.load(open("baseline.json"))["milliseconds"]
            print(fresh / triton.testing.do_bench(lambda: torch.exp2(x)))
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts) -> Iterator[Hit]:
        for event in script.arithmetic:
            stored = event.args[0]
            if event.op != "truediv" or origin_of(stored) & Origin.TIME or script.ratios:
                continue
            is_literal = isinstance(stored.constant, float) and not stored.name and stored.data not in _UNIT_FACTORS
            is_loaded = origin_of(stored) & Origin.FILE and not stored.name.startswith("operator.")
            if (is_literal and _gives_a_count(event, script)) or (is_loaded and _is_from_a_child(event, script)):
                continue
            if (is_literal or is_loaded) and any(not figure.inverted for figure in script.figures(event.args[1])):
                source = f"the literal {stored.data:g}" if is_literal else "a figure from a file"
                yield Hit(event, f"The measured time is compared with {source}, not with a baseline timed in this run.")


def _gives_a_count(quotient: Event, script: BenchmarkFacts) -> bool:
    """A time to fill, over the time of one call, is a number of calls."""
    users = (event for event in script.events[quotient.index + 1 :] if quotient.result in event.operands)
    return any(
        event.op in ("int", "ceil", "floor", "round") and len(event.args) == 1 and event.run == quotient.run
        for event in users
    )


def _is_from_a_child(quotient: Event, script: BenchmarkFacts) -> bool:
    """The file's name was handed to a process that this run started."""
    readers = (each.event for each in ancestors(quotient.args[0], Origin.FILE) if each.event)
    files = {event.argument(0) for event in readers if event.name in vocabulary.FILE_READERS}
    children = (event for event in script.events[: quotient.index] if event.name.startswith(_STARTS_A_PROCESS))
    return any(
        word in files or (word.text and word.text in {file.text for file in files})
        for event in children
        for word in ancestors(event.argument(0, "args"), limit=60)
    )
