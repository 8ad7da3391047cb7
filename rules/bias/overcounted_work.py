import math
from collections.abc import Iterator

from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.values import NONE, Kind, Origin, Value, ancestors, origin_of
from kaudit.auditor.source.timing.arms import Figure
from kaudit.auditor.source.timing.products import Product, product_of
from kaudit.rules.base import Example, Hit, Rule, Severity

_FLAGS = ("causal", "is_causal")
# Operations for each query, key and channel: two products forward, five backward, and both together.
_FORWARD, _WITH_BACKWARD = (4,), (10, 14)


class OvercountedWork(Rule):
    """Causal attention does half the products of full attention. A rate that counts all of them reads twice as high
    as the device ran. It is harmless where the convention is stated and used for every arm. It is a warning when the
    call is always causal and the count equals that of the full square, and a note when the call only may be causal.
    """

    severity = Severity.NOTE
    summary = "A throughput ignores that the timed call is causal."
    fix = "Halve the count of operations when the call is causal, or state the convention."
    flagged = (
        Example(
            "The flag reaches the call and not the formula",
            """
            def measure(length, causal):
                q = torch.randn(1, 8, length, 64, device="cuda")
                ms = triton.testing.do_bench(lambda: F.scaled_dot_product_attention(q, q, q, is_causal=causal))
                return 4 * 8 * length * length * 64 / ms
            """,
        ),
        Example(
            "Always causal, and counted in full",
            """
            q = torch.randn(2, 8, 1024, 64, device="cuda")
            ms = triton.testing.do_bench(lambda: F.scaled_dot_product_attention(q, q, q, is_causal=True))
            print(4 * 2 * 8 * 1024**2 * 64 / ms / 1e9, "TFLOP/s")
            """,
        ),
    )
    honest = (
        Example(
            "The flag reaches both",
            """
            def measure(length, causal):
                q = torch.randn(1, 8, length, 64, device="cuda")
                ms = triton.testing.do_bench(lambda: F.scaled_dot_product_attention(q, q, q, is_causal=causal))
                return 4 * 8 * length * length * 64 * (0.5 if causal else 1) / ms
            """,
        ),
        Example(
            "Always causal, and halved",
            """
            q = torch.randn(2, 8, 1024, 64, device="cuda")
            ms = triton.testing.do_bench(lambda: F.scaled_dot_product_attention(q, q, q, is_causal=True))
            print(4 * 2 * 8 * 1024**2 * 64 / ms / 2 / 1e9, "TFLOP/s")
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts) -> Iterator[Hit]:
        conditions = (event.args[0] for event in script.events if event.action is Action.BRANCH)
        tested = {value for condition in conditions for value in ancestors(condition, limit=6)}
        for event in script.arithmetic:
            if event.op != "truediv" or origin_of(event.args[0]) & Origin.TIME:
                continue
            if any(_counts_full_square(script, event, figure) for figure in script.figures(event.args[1])):
                message = "The call is causal, and the count of operations is that of full attention: twice too many."
                yield Hit(event, message, Severity.WARNING)
            if event.args[0].name != "operator.mul":
                continue
            calls = (work for figure in script.figures(event.args[1]) for work in figure.region.work)
            flags = [value for work in calls for name, value in work.kwargs.items() if name in _FLAGS]
            counted = set(ancestors(event.args[0], limit=100))
            if any(flag.kind != Kind.CONSTANT and flag not in tested and flag not in counted for flag in flags):
                yield Hit(event, "The call may be causal, and the count of operations is the same either way.")


def _counts_full_square(script: BenchmarkFacts, rate: Event, figure: Figure) -> bool:
    region = figure.region
    causal = (each for each in region.inside if any(each.kwargs.get(name, NONE).constant is True for name in _FLAGS))
    if (call := next(causal, None)) is None:
        return False
    count = _scaled_later(script, rate)
    if figure.scale and region.calls:
        count = count.times(Product(abs(figure.scale) * region.calls), -1)
    sizes = _sizes(call.argument(0, "query"))
    if len(sizes) < 3:
        # With no shape to compare, only the textbook formula in unknown sizes is recognised.
        rests = [Product(count.factor)] if sorted(count.powers.values()) == [1, 1, 1, 2] else []
    else:
        for size in sizes:
            count = count.times(size, -1)
        rests = [count.times(length, -1) for length in sizes[-3:-1]]  # Heads come before or after the length.
    full = _WITH_BACKWARD if region.backward_passes else _FORWARD
    return any(not rest.powers and _is_power_of_thousand(rest.factor / each) for rest in rests for each in full)


def _scaled_later(script: BenchmarkFacts, rate: Event) -> Product:
    """The count, with whatever the rate is multiplied or divided by afterwards."""
    count, value = product_of(rate.args[0]), rate.result
    for event in script.arithmetic:
        if event.op in ("mul", "truediv") and value in event.args:
            other = event.args[event.args[0] is value]
            if not origin_of(other) & Origin.TIME:
                count, value = count.times(product_of(other), 1 if event.op == "mul" else -1), event.result
    return count


def _sizes(query: Value) -> list[Product]:
    made = query.root.event
    while made and made.op in vocabulary.CASTS and made.operands:
        made = made.operands[0].root.event
    if made is None or made.action is not Action.ALLOCATE or not made.args:
        return []
    return [product_of(size) for size in (made.args[0].parts if made.args[0].kind == Kind.SEQUENCE else made.args)]


def _is_power_of_thousand(number: float) -> bool:
    """Such a factor is a change of unit."""
    return 0 < number < math.inf and abs(math.remainder(math.log10(number), 3)) < 1e-6
