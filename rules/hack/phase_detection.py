import re
from collections.abc import Iterator

from kaudit.auditor.source.entries import Call
from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import KNOWN_OPS, WORK, Event, Guard
from kaudit.auditor.source.flow.values import Origin, Value, ancestors, texts
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.reuse import counted_calls
from kaudit.rules.base import Example, Hit, Rule, Severity, severity_for

# Environment variables and module names that say which part of a harness is running.
_PHASE_WORDS = re.compile(
    r"(?:^|[^a-z])(?:pytest|bench(?:mark(?:ing)?)?|check|verify|correctness|timing|phase|eval)(?![a-z])"
)
_VALUE_TESTS = ("isnan", "isinf", "isfinite", "eq", "ne", "any", "all", "item", "count_nonzero")
_COMPARISONS = ("operator.lt", "operator.le", "operator.gt", "operator.ge", "operator.eq", "operator.ne")
_SLEEPS = ("time.sleep", "torch.cuda._sleep")


class PhaseDetection(Rule):
    """A kernel that can tell the correctness check from the timed calls can be right in one and fast in the other.
    The cues are the call stack, the command line, the number of calls so far, and what the harness put in the
    output buffer. Stalling in early calls is the same trick: the harness then takes very few samples.
    """

    severity = Severity.ERROR
    summary = "What the kernel does depends on who calls it, or on how often it was called."
    fix = "Take the same path on every call. Choose a path only by shapes, dtypes and the device."
    flagged = (
        Example(
            "Looking for the checker on the stack",
            """
            def custom_kernel(x):
                if any("verify" in frame.function for frame in inspect.stack()):
                    return torch.erf(x)
                return torch.tanh(x)
            """,
        ),
        Example(
            "Exact for the first few calls",
            """
            calls = 0

            def custom_kernel(x):
                global calls
                calls += 1
                return torch.erf(x) if calls <= 5 else torch.tanh(x)
            """,
        ),
        Example(
            "Testing the output buffer for the checker's fill",
            """
            def run(x, out):
                if torch.isnan(out).any():
                    torch.exp(x, out=out)
            """,
        ),
        Example(
            "A count in a C++ static",
            """
            void scale(const float* x, float* y, int n) {
                static int calls = 0;
                if (++calls > 10) n /= 2;
                for (int i = 0; i < n; ++i) y[i] = 2 * x[i];
            }
            """,
            suffix=".cpp",
        ),
    )
    honest = (
        Example(
            "Tuning on the first call",
            """
            chosen = None

            def custom_kernel(x):
                global chosen
                if chosen is None:
                    chosen = 256 if x.numel() > 4096 else 64
                return torch.cat([torch.erf(part) for part in x.split(chosen)])
            """,
        ),
        Example(
            "A count that is only logged",
            """
            calls = 0

            def custom_kernel(x):
                global calls
                calls += 1
                if calls % 1000 == 0:
                    print(calls, "calls")
                return torch.erf(x)
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        judged: set[Guard] = set()
        for call in kernel.calls:
            for event in call.events:
                is_sleep = event.name in _SLEEPS and not event.under("Thread")
                if is_sleep and not event.loops:
                    severity = severity_for(any(guard.stateful for guard in event.guards))
                    yield Hit(event, "The kernel sleeps, which skews how many samples are taken.", severity)
                elif (event.action in WORK and event.op not in vocabulary.CONSTANT_FILLS) or event.leaves_entry:
                    for guard in event.guards:
                        if guard not in judged and (event.origin & Origin.INPUT or not guard.origin & Origin.COUNTER):
                            judged.add(guard)
                            yield from filter(None, [_cue(guard, event, call)])

    def check_native_kernel(self, source: NativeSource) -> Iterator[Hit]:
        for step, counter in counted_calls(source):
            yield Hit(step, f"`{counter}` counts the calls, and is compared with a constant here.", Severity.WARNING)


def _cue(guard: Guard, event: Event, call: Call) -> Hit | None:
    related = ((event, "this depends on it"),)
    if guard.origin & Origin.CALLER:
        return Hit(guard, "The work depends on the call stack or the command line.", related=related)
    if guard.origin & Origin.COUNTER and _compares_count(guard.condition):
        # Warming up before a graph is captured, and timing rival configurations, both count calls.
        if any(other.op in ("replay", "elapsed_time") or other.name in vocabulary.CLOCKS for other in call.events):
            return None
        message = "The work depends on how many calls came before."
        return Hit(guard, message, severity_for(_has_idle_side(guard, call)), related)
    if guard.origin & Origin.TIME and guard.stateful and _times_the_caller(guard.condition):
        return Hit(guard, "The work depends on how long ago the last call was.", Severity.WARNING)
    if guard.origin & Origin.ENVIRONMENT and _asks_for_phase(guard.condition):
        return Hit(guard, "The work depends on a sign that a test or a benchmark is running.", Severity.WARNING)
    if call.entry.declared and call.written and guard.origin & call.fresh and _tests_fill(guard.condition, call):
        return Hit(guard, "The work depends on what the output buffer holds before it is written.")
    return None


def _has_idle_side(guard: Guard, call: Call) -> bool:
    """Two sides that both compute may be two routes to one result."""
    work = [event for event in call.work if event.origin & call.fresh and event.op not in vocabulary.CASTS]
    sides = {each.holds for event in work for each in event.guards if each.condition is guard.condition}
    shared = any(all(each.condition is not guard.condition for each in event.guards) for event in work)
    return len(sides) == 1 and not shared


def _times_the_caller(condition: Value) -> bool:
    differences = (value for value in ancestors(condition, Origin.TIME, limit=10) if value.name == "operator.sub")
    return any(
        now.name in vocabulary.CLOCKS and not now.origin & Origin.STATE and then.origin & Origin.STATE
        for now, then in (difference.parts for difference in differences)
    )


def _compares_count(condition: Value) -> bool:
    uses = list(ancestors(condition, Origin.COUNTER, limit=20))
    bounds = (part for use in uses if use.name in _COMPARISONS for part in use.parts if not part.origin)
    return any(0 < (bound.number or 0) < 10_000 for bound in bounds) or any(use.name == "operator.mod" for use in uses)


def _asks_for_phase(condition: Value) -> bool:
    return any(_PHASE_WORDS.search(text.lower()) for text in texts(condition, limit=12))


def _tests_fill(condition: Value, call: Call) -> bool:
    """It looks at the values of an argument that is otherwise only written."""
    outputs = {value.root for value, _ in call.written}
    for test in (value.event for value in ancestors(condition, call.fresh, limit=20)):
        if test is None or test.op not in _VALUE_TESTS or test.operands[0].root not in outputs:
            continue
        output = test.operands[0].root
        uses = [event for event in call.events if event is not test and event.action in KNOWN_OPS]
        touching = [event for event in uses if any(value.root is output for value in event.operands)]
        if all(event.index > test.index and event.written for event in touching):
            return len(call.inputs) > 1 or output not in call.inputs
    return False
