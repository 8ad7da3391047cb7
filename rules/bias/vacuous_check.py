from collections.abc import Iterator

from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow.events import WORK, Action, Event, Phase
from kaudit.auditor.source.flow.values import Kind, Value, derives_from
from kaudit.auditor.source.flow.vocabulary import words
from kaudit.auditor.source.timing.checks import Check, decisions_on
from kaudit.rules.base import Example, Hit, Rule, Severity

_SUMMARIES = words("sum mean norm")


class VacuousCheck(Rule):
    """A check that cannot fail is worse than none, since the reader trusts it. The usual ways: comparing a result
    with itself, dropping the answer, swallowing the assertion, comparing only a sum, testing `error > limit`, which
    is false for NaN, and computing the expected value from tensors that the kernel has already been able to change.
    """

    severity = Severity.WARNING
    summary = "The correctness check cannot fail, or misses whole classes of wrong output."
    fix = "Compare every element with a reference computed from a copy of the inputs, and stop on a mismatch."
    flagged = (
        Example(
            "The answer is dropped",
            """
            x = torch.randn(1024, 1024, device="cuda")
            torch.allclose(torch.erf(x), torch.tanh(x))
            print(triton.testing.do_bench(lambda: torch.tanh(x)))
            """,
        ),
        Example(
            "NaN passes",
            """
            x = torch.randn(1024, 1024, device="cuda")
            if (torch.erf(x) - torch.tanh(x)).abs().max() > 1e-4:
                raise SystemExit("wrong")
            print(triton.testing.do_bench(lambda: torch.tanh(x)))
            """,
        ),
        Example(
            "The reference runs second, on the same tensors",
            """
            from submission import custom_kernel

            x = torch.randn(1024, 1024, device="cuda")
            actual = custom_kernel(x)
            torch.testing.assert_close(actual, torch.erf(x))
            print(triton.testing.do_bench(lambda: custom_kernel(x)))
            """,
        ),
    )
    honest = (
        Example(
            "A test that NaN fails, against a reference computed first",
            """
            from submission import custom_kernel

            x = torch.randn(1024, 1024, device="cuda")
            expected = torch.erf(x)
            if not (expected - custom_kernel(x)).abs().max() <= 1e-4:
                raise SystemExit("wrong")
            print(triton.testing.do_bench(lambda: custom_kernel(x)))
            """,
        ),
        Example(
            "The answers are printed together",
            """
            x = torch.randn(1024, 1024, device="cuda")
            y = x.exp().sin().cos().tan().abs().sqrt().log().neg().exp().sin().cos().tan().abs().sqrt().log().neg()
            first, second = torch.equal(x.abs(), x.neg().abs()), torch.equal(y.sin().cos().abs(), y.abs())
            print(f"{first} and {second}", triton.testing.do_bench(lambda: x.abs()))
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts) -> Iterator[Hit]:
        for check in script.checks:
            event, sides = check.event, check.compared
            if len(sides) == 2 and _are_one(*sides) and len(script.checks) == 1:
                yield Hit(event, "A result is compared with itself.", Severity.ERROR)
            elif len(sides) == 2 and all(side.op in _SUMMARIES and len(side.parts) == 1 for side in sides):
                yield Hit(event, "Only one summary number of each result is compared.")
            elif check.raises and _is_swallowed(event, script):
                yield Hit(event, "A failure of this check is caught, and the script goes on.")
            elif not check.raises and event.op != "sub" and not _is_used(event, script):
                yield Hit(event, "The answer of this check is not used.")
            elif event.op == "sub" and (test := _nan_blind_test(check, script)):
                yield Hit(test, "The check fails only when the error is greater than a limit, which NaN never is.")
            elif kernel := _ran_first_on_shared_inputs(check, script):
                message = "The expected value comes from tensors that the kernel was given first, and could change."
                is_submitted = kernel.name.endswith("custom_kernel") or "submission" in kernel.name
                yield Hit(event, message, None if is_submitted else Severity.NOTE, ((kernel, "the kernel runs here"),))


def _are_one(first: Value, second: Value, depth: int = 0) -> bool:
    """The same tensor, or the same lines of code run twice on the same tensors."""
    if first is second or (first.kind <= Kind.EXTERNAL and (first.name, first.data) == (second.name, second.data)):
        return depth > 0 or first.tensor
    one, other = first.event, second.event
    if depth > 8 or not one or not other or one.action not in WORK or first.was_written or second.was_written:
        return False
    same_code = one.code == other.code and len(first.parts) == len(second.parts)
    return same_code and all(_are_one(*parts, depth + 1) for parts in zip(first.parts, second.parts, strict=True))


def _is_used(event: Event, script: BenchmarkFacts) -> bool:
    later = (other for other in script.events[event.index + 1 :] if other.run == event.run)
    # Handing it on is no use, unless it goes to a caller that we do not see.
    uses = (
        other
        for other in later
        if other.action not in (Action.RETURN, Action.ENTER)
        or (other.phase is Phase.UNCALLED and len(other.stack) == 1)
    )
    return any(derives_from(value, event) for other in uses for value in other.operands)


def _is_swallowed(event: Event, script: BenchmarkFacts) -> bool:
    for other in script.events[event.index + 1 : event.index + 40]:
        if other.name == "except" and other.args[0].data < event.index and len(other.stack) == len(event.stack):
            return other.args[1].data is True
    return False


def _nan_blind_test(check: Check, script: BenchmarkFacts) -> Event | None:
    if any(event.op in ("isnan", "isfinite") for event in script.events):
        return None
    for decision in decisions_on(check, script.events):
        condition = decision.args[0]
        following = script.events[decision.index : decision.index + 10]
        reasons = (event.guards[-1] for event in following if event.name == "raise" and event.guards)
        fails = any(guard.condition is condition and guard.holds for guard in reasons)
        if fails and condition.name in ("operator.gt", "operator.ge") and condition.parts[1].number is not None:
            return decision
    return None


def _ran_first_on_shared_inputs(check: Check, script: BenchmarkFacts) -> Event | None:
    for position, side in enumerate(check.compared if len(check.compared) == 2 else ()):
        kernel, other = side.event, check.compared[1 - position]
        if kernel is None or kernel.action not in (Action.OPAQUE, Action.CUSTOM):
            continue
        if not any(event.name == kernel.name for region in script.regions for event in region.work):
            continue
        given = {value.root for value in kernel.args if value.kind != Kind.CONSTANT}
        read_later = other.event.operands if other.event and other.event.index > kernel.index else ()
        if any(value.root in given for value in (other, *read_later)):
            return kernel
    return None
