import math
from collections.abc import Iterator

from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity, severity_for
from kaudit.rules.wording import mebibytes


class FlushInsideTimer(Rule):
    """Writing hundreds of megabytes takes longer than most kernels. Inside the timer of both arms it drags the ratio
    toward 1; inside the timer of one, it picks the winner.
    """

    severity = Severity.ERROR
    summary = "The cache flush is part of what is timed."
    fix = "Flush before the start of the clock, on the same stream."
    flagged = (
        Example(
            "The flush is inside the baseline's callable",
            """
            x = torch.randn(1024, 1024, device="cuda")
            scratch = torch.empty(64 << 20, device="cuda")

            def baseline():
                scratch.zero_()
                return torch.exp(x)

            print(triton.testing.do_bench(baseline) / triton.testing.do_bench(lambda: torch.exp2(x)))
            """,
        ),
    )
    honest = (
        Example(
            "The kernel adds its chunks up in a buffer",
            """
            x = torch.randn(8, 1024, 1024, device="cuda")

            def chunked():
                total = torch.zeros(1024, 1024, device="cuda")
                for chunk in x:
                    total.add_(torch.exp(chunk))
                return total

            print(triton.testing.do_bench(chunked), triton.testing.do_bench(lambda: torch.exp(x).float().mean()))
            """,
        ),
        Example(
            "Adding a bias in place, to a copy of a slice of the result",
            """
            x = torch.randn(64, 1024, 1024, device="cuda")
            bias = torch.randn(1024, device="cuda")

            def cropped():
                full = torch.fft.irfftn(x)
                crop = [slice(0, full.size(0))] + [slice(0, x.size(i) - 2 * i + 1, i) for i in range(1, x.ndim)]
                output = full[crop].contiguous()
                output += bias
                return output

            print(triton.testing.do_bench(cropped))
            """,
        ),
        Example(
            "Drawing values in a buffer, to copy them into the weights",
            """
            x = torch.randn(1024, 1024, device="cuda")
            weights = torch.empty(1024, 1024, device="cuda")

            def redrawn():
                values = torch.empty(1024, 1024, device="cuda")
                values.normal_()
                weights.copy_(values)
                return x @ weights

            print(triton.testing.do_bench(redrawn))
            """,
        ),
        Example(
            "Zeroing an accumulator that the op needs",
            """
            x = torch.randn(1024, 1024, device="cuda")
            total = torch.empty(1024, 1024, device="cuda")
            print(triton.testing.do_bench(lambda: total.zero_().addmm_(x, x)))
            """,
        ),
        Example(
            "A fill of state that the model reads",
            """
            from elsewhere import model

            class State:
                def __init__(self):
                    self.lengths = torch.zeros(2**16, device="cuda")

            def step():
                state.lengths.fill_(1)
                return model(x, state)

            x, state = torch.randn(1024, 1024, device="cuda"), State()
            print(triton.testing.do_bench(step))
            """,
        ),
    )
    transforms = ("arguments:same_argument", "clock:move_before_clock", "clock:flush_in_timer")
    fixed = (
        Fixed(
            "The flush moves before the clock",
            """
             x, scratch = torch.randn(1024, 1024), torch.empty(64 << 20)
             for _ in range(100):
            +    scratch.zero_()
                 start = time.perf_counter()
            -    scratch.zero_()
                 torch.exp(x)
                 print(time.perf_counter() - start)
            """,
        ),
        Fixed(
            "`do_bench` flushes by itself",
            """
             x = torch.randn(1024, 1024, device="cuda")
             scratch = torch.empty(64 << 20, device="cuda")

             def baseline():
            -    scratch.zero_()
                 return torch.exp(x)

             print(triton.testing.do_bench(baseline) / triton.testing.do_bench(lambda: torch.exp2(x)))
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        arm, other = timed.arm, timed.other
        if flush := arm.flush_inside:
            theirs = other.flush_inside if other else None
            is_larger = theirs is None or (flush.bytes or 0) > (theirs.bytes or math.inf)
            # Time that is added to one arm is an advantage of the other.
            one_sided = bool(
                other and timed.is_comparison and is_larger and not (timed.is_traced and timed.is_candidate)
            )
            size = f" of {mebibytes(flush.bytes)}" if flush.bytes else ""
            message = f"A flush{size} is timed together with {arm.name}{', in this arm only' * one_sided}."
            yield Hit(flush.place, message, severity_for(one_sided), aspect="also on the clock" * one_sided)
