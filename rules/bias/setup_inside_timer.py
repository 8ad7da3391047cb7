from collections.abc import Iterator

from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity


class SetupInsideTimer(Rule):
    """Building a module, drawing inputs, compiling and copying to the device are not part of the op. Charged to the
    baseline alone they inflate the ratio; charged to every arm they hide the differences.
    """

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
    transforms = ("arguments:same_argument", "inputs:same_inputs", "clock:hoist", "clock:move_before_clock")
    fixes_are_safe = False
    fixed = (
        Fixed(
            "The module is built once",
            """
             x = torch.randn(1024, 1024, device="cuda")
            +module = torch.nn.LayerNorm(1024, device="cuda")
            -baseline = triton.testing.do_bench(lambda: torch.nn.LayerNorm(1024, device="cuda")(x))
            +baseline = triton.testing.do_bench(lambda: module(x))
             print(baseline / triton.testing.do_bench(lambda: F.layer_norm(x, (1024,))))
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        arm, other = timed.arm, timed.other
        is_baseline = other is not None and timed.is_comparison and not timed.is_candidate
        shared = {each.what for each in other.setup_inside} if other else set()
        if is_baseline and (extras := [each for each in arm.setup_inside if each.what not in shared]):
            message = f"Only the baseline's time includes {' and '.join(dict.fromkeys(each.what for each in extras))}."
            yield Hit(extras[0].place, message, aspect="also on the clock")
        elif arm.setup_inside and not timed.is_traced:  # A trace takes any call beside the op for set-up.
            step = arm.setup_inside[0]
            yield Hit(step.place, f"The time of {arm.name} includes {step.what}.", Severity.WARNING)
