from collections.abc import Iterator

from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow.events import Event
from kaudit.auditor.source.protocol import AUTOCAST, GRADIENTS, THREADS, Difference, Protocol, TimedArm
from kaudit.auditor.source.timing.extra_work import unneeded_work
from kaudit.auditor.source.timing.regions import Region
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity, severity_for

_SLOWER_FIRST = {
    "float32 matmul precision": ("highest", "high", "medium"),
    "deterministic algorithms": ("True", "False"),
    **dict.fromkeys(("cudnn.allow_tf32", "cudnn.benchmark", "cudnn.enabled", "mkldnn.enabled"), ("False", "True")),
    GRADIENTS: ("True", "False"),
    AUTOCAST: ("off", "on", "torch.float16", "torch.bfloat16"),
}
_DEFAULT = "at its default"
# The same for the names that reading gives, with the place of the default among the values.
_AS_WRITTEN = {
    "set_float32_matmul_precision": (_DEFAULT, "'highest'", "'high'", "'medium'"),
    "matmul.allow_tf32": (_DEFAULT, "False", "True"),
    "cudnn.benchmark": (_DEFAULT, "False", "True"),
    **dict.fromkeys(("cudnn.allow_tf32", "cudnn.enabled", "mkldnn.enabled"), ("False", "True", _DEFAULT)),
    **dict.fromkeys(("deterministic_algorithms", "cudnn.deterministic"), ("True", "False", _DEFAULT)),
    "set_grad_enabled": (_DEFAULT, "True", "False"),
    "CUDA_LAUNCH_BLOCKING": ("'1'", "'0'", _DEFAULT),
}


class HandicappedBaseline(Rule):
    """A ratio is about the kernels only if all else is equal. TF32 or autocast for one arm, fewer threads,
    deterministic algorithms, autograd left on, or a pause inside the timer each give a gain with no better kernel.
    So does work that only the baseline does, such as a gradient in a forward pass. From reading, it is an error only
    if the baseline is known to have the slower setting, and to run an op that the setting governs.
    """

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
        Example(
            "The baseline's forward pass also computes the gradient",
            """
            class Softplus(torch.autograd.Function):
                @staticmethod
                def forward(ctx, x):
                    grown = torch.exp(x)
                    ctx.save_for_backward(grown / (1 + grown))
                    return torch.log1p(grown)

            x = torch.randn(4096, 4096, device="cuda")
            print(triton.testing.do_bench(lambda: Softplus.apply(x)) / triton.testing.do_bench(lambda: F.softplus(x)))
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
        Example(
            "It only keeps what it needed anyway",
            """
            class Softplus(torch.autograd.Function):
                @staticmethod
                def forward(ctx, x):
                    grown = torch.exp(x)
                    ctx.save_for_backward(grown)
                    return torch.log1p(grown)

            x = torch.randn(4096, 4096, device="cuda")
            print(triton.testing.do_bench(lambda: Softplus.apply(x)) / triton.testing.do_bench(lambda: F.softplus(x)))
            """,
        ),
    )
    transforms = (
        "arguments:same_argument",
        "settings:same_flag",
        "settings:same_mode",
        "arguments:same_choice",
        "clock:move_before_clock",
    )
    fixes_are_safe = False
    fixed = (
        Fixed(
            "The candidate's flag is set for both",
            """
             x = torch.randn(1024, 1024, device="cuda")
            +torch.backends.cuda.matmul.allow_tf32 = True
             baseline = triton.testing.do_bench(lambda: x @ x)
            -torch.backends.cuda.matmul.allow_tf32 = True
             print(baseline / triton.testing.do_bench(lambda: torch.mm(x, x)))
            """,
        ),
        Fixed(
            "The baseline joins the candidate's block",
            """
             x = torch.randn(1024, 1024, device="cuda")
            -baseline = triton.testing.do_bench(lambda: x @ x)
             with torch.autocast("cuda"):
            +    baseline = triton.testing.do_bench(lambda: x @ x)
                 candidate = triton.testing.do_bench(lambda: torch.mm(x, x))
             print(baseline / candidate)
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        for each in timed.settings if timed.baseline else ():
            slower = _is_slower(each, timed.arm)
            # Reading tells the baseline for certain only where one arm is a library's and the other is not.
            may_be_swapped = timed.baseline and timed.baseline.is_library == timed.arm.is_library
            if slower or (not timed.is_traced and (slower is None or may_be_swapped)):
                message = f"`{each.name}` is {each.baseline} for the baseline and {each.candidate} for the candidate."
                aspect = "threads" if each.name == THREADS else "backend flags"
                yield Hit(
                    each.place,
                    message,
                    severity_for(slower and each.certain and timed.is_comparison),
                    each.related,
                    aspect,
                )

    def check_benchmark(self, script: BenchmarkFacts) -> Iterator[Hit]:
        for pair in script.pairs:
            theirs, ours = map(_pauses, pair.arms)
            if theirs and not ours:
                message = f"`{theirs[0].name}` is timed as part of the baseline only."
                is_always = theirs[0].guards == pair.baseline.start.guards
                yield Hit(theirs[0], message, severity_for(pair.ratio and is_always))
            if pair.ratio and (extra := unneeded_work(pair.baseline)) and not unneeded_work(pair.candidate):
                message = f"The baseline also runs `{extra[-1].op}`, which its timed result does not need."
                yield Hit(extra[-1], message, Severity.WARNING, ((pair.baseline.place, "timed here"),))


def _pauses(arm: Region) -> list[Event]:
    """One in an exception handler waits for a lock or for memory, and only after a failure."""
    pauses = (event for event in arm.inside if event.name in ("time.sleep", "gc.collect", "torch.cuda.empty_cache"))
    return [event for event in pauses if not any(guard.in_handler for guard in event.guards[len(arm.start.guards) :])]


def _is_slower(setting: Difference, arm: TimedArm) -> bool | None:
    """Whether the baseline has the slower value. None if that is not known."""
    theirs, ours, order = setting.baseline, setting.candidate, _SLOWER_FIRST.get(setting.name, ())
    order = order or next((each for name, each in _AS_WRITTEN.items() if setting.name.endswith(name)), ())
    if setting.name.endswith(THREADS) and theirs.isdigit() and ours.isdigit():
        return not arm.on_gpu and int(theirs) < int(ours)
    return order.index(theirs) < order.index(ours) if theirs in order and ours in order else None
