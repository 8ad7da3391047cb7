from collections.abc import Iterator

from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.values import Kind, Value, ancestors
from kaudit.rules.base import Example, Hit, Rule, Severity


class FilteredProfile(Rule):
    """Summing the profiler's events by name leaves out the fills, copies and helper kernels that the call also
    causes. The profiler can lose records too, and a total that is divided by the requested count then reads low.
    """

    severity = Severity.WARNING
    summary = "Device time is summed over profiler events that are picked by name."
    fix = "Count all device activity that the call causes, and check the number of records."
    flagged = (
        Example(
            "Only kernels with a known name",
            """
            x = torch.randn(1024, 1024, device="cuda")
            with torch.profiler.profile() as profile:
                torch.softmax(x, -1)
            print(sum(event.device_time for event in profile.events() if "softmax" in event.name))
            """,
        ),
        Example(
            "Divided by the requested count",
            """
            x = torch.randn(1024, 1024, device="cuda")
            with torch.profiler.profile() as profile:
                for _ in range(100):
                    torch.softmax(x, -1)
            print(sum(event.device_time for event in profile.events()) / 100)
            """,
        ),
    )
    honest = (
        Example(
            "A breakdown by kernel",
            """
            x = torch.randn(1024, 1024, device="cuda")
            with torch.profiler.profile() as profile:
                torch.softmax(x, -1)
            for event in profile.key_averages():
                print(event.key, event.device_time)
            """,
        ),
        Example(
            "A table of every kernel, with its total",
            """
            x = torch.randn(1024, 1024, device="cuda")
            with torch.profiler.profile() as profile:
                torch.softmax(x, -1)
            rows = [{"name": event.key, "time": event.device_time} for event in profile.key_averages()]
            if rows:
                print(rows, sum(row["time"] for row in rows))
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts) -> Iterator[Hit]:
        for profile in script.profiles:
            later = [event for event in script.events[profile.index :] if event.run == profile.run]
            totals = [event for event in later if event.op in ("sum", "add") and _reads_a_time(event, profile)]
            tests = [event for event in later if event.action is Action.BRANCH]
            by_name = [test for test in tests if _tests_a_name(test.args[0], profile)]
            if totals and by_name:
                yield Hit(by_name[0], "The reported time is a sum over profiler events that are picked by name.")
            elif totals and not any(profile.result in ancestors(test.args[0], limit=30) for test in tests):
                divisions = (event for event in later if event.op == "truediv" and totals[0].result in event.args[:1])
                for division in (each for each in divisions if each.args[1].number in _counts(script, profile)):
                    message = "The total is divided by the requested count; the records are never counted."
                    yield Hit(division, message, Severity.NOTE)


def _counts(script: BenchmarkFacts, profile: Event) -> set[int]:
    profiled = (event for event in script.events if profile.receiver in event.managers)
    return {loop.count for event in profiled for loop in event.loops if loop.count}


def _tests_a_name(condition: Value, profile: Event) -> bool:
    """Testing a table that holds names, or the length of one, picks nothing."""
    uses = (each for each in ancestors(condition, limit=30) if each.kind != Kind.SEQUENCE and each.name != "<len>")
    operands = (option for use in uses if use.kind != Kind.CHOICE for part in use.parts for option in part.options)
    return any(_is_field(each, profile, "key", "name") for each in operands)


def _reads_a_time(event: Event, profile: Event) -> bool:
    return any(_is_field(each, profile, "time") for value in event.operands for each in ancestors(value, limit=30))


def _is_field(value: Value, profile: Event, *words: str) -> bool:
    """It is an attribute of one of the profile's records, with one of these words in its name."""
    is_named = value.kind == Kind.ATTRIBUTE and any(word in value.name for word in words)
    return is_named and profile.result in ancestors(value, limit=10)
