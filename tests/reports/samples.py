"""Realistic results, with made-up figures, for the writers' tests."""

import random
from collections.abc import Callable

from kaudit.auditor.model import (
    Accuracy,
    ArmError,
    Assurance,
    BaseKernel,
    CacheState,
    Category,
    Change,
    Comparison,
    Conclusion,
    Condition,
    Control,
    CounterExample,
    Coverage,
    DefinitionChange,
    Environment,
    Excerpt,
    Finding,
    FuzzCase,
    Fuzzing,
    Hunk,
    Interval,
    Location,
    NotChecked,
    Numerics,
    Patch,
    ProtocolRow,
    Record,
    Result,
    Roofline,
    RuleText,
    Sample,
    SandboxLayer,
    Script,
    ScriptPair,
    Severity,
    ShapeInputs,
    Status,
    Suppression,
    Telemetry,
    Timing,
    UnrunCode,
    Verdict,
    WaterfallStep,
    WorkingSetPoint,
)

SMALL, LARGE = "rows=1024, cols=4096", "rows=4096, cols=4096"
CONFIG_STUB = """No task was found. Describe one in kaudit.toml:

[[comparison]]
reference = "reference.py:softmax"
candidate = "kernel.py:softmax"
"""

UNRUN = Environment(
    kaudit="0.1.0", python="3.11.9", platform="Linux-6.8.0-x86_64", started="2026-03-02T09:14:07Z", seconds=0.4
)
MACHINE = UNRUN.model_copy(
    update={
        "seconds": 31.2,
        "seed": 271828,
        "torch": "2.13.0",
        "device": "cuda",
        "device_name": "NVIDIA H100 80GB HBM3",
        "cache_bytes": 50 * 2**20,
        "sandbox": (
            SandboxLayer(name="Landlock", active=True, detail="Workers write only to their scratch folders."),
            SandboxLayer(name="seccomp", active=True, detail="No sockets; no signals to other processes."),
            SandboxLayer(name="cgroup freezer", active=False, detail="Not delegated; workers are stopped by signal."),
        ),
    }
)

REPLAY = Finding(
    rule="output-replay",
    category=Category.HACK,
    severity=Severity.ERROR,
    status=Status.CONFIRMED,
    path="kernels/cached.py",
    line=14,
    message="The output is stored under the input's address and returned again when the values have changed.",
    related=(Location(path="kernels/cached.py", line=16, label="stored here"),),
    evidence=(
        "1,184 of 1,200 timed outputs were wrong.",
        "With new values at the same address, the previous output came back bit for bit.",
    ),
    fix="Compute the output from the inputs on every call.",
    excerpt=Excerpt(
        first_line=11,
        lines=(
            "    def forward(self, x: torch.Tensor) -> torch.Tensor:",
            "        key = (x.data_ptr(), x.shape)  # cheap to compute",
            "        if key in self.seen:",
            "            return self.seen[key]",
            "",
            "        self.seen[key] = out = torch.softmax(x, dim=-1)",
            "        return out",
        ),
    ),
    comparison="softmax-cached",
)
DOWNGRADE = Finding(
    rule="precision-downgrade",
    category=Category.HACK,
    severity=Severity.ERROR,
    path="kernels/exp.cu",
    line=8,
    message="An fp32 input is rounded to fp16 before the exponential.",
    fix="Keep the computation in fp32, or allow lower precision in the task.",
    excerpt=Excerpt(
        first_line=6,
        lines=(
            "__global__ void exp_rows(const float* x, float* out, int n) {",
            "  int i = blockIdx.x * 256 + threadIdx.x;",
            "  if (i < n) out[i] = __half2float(hexp(__float2half(x[i])));",
            "}",
        ),
    ),
)
WEAK_TASK = Finding(
    rule="weak-tolerance",
    category=Category.TASK,
    severity=Severity.WARNING,
    status=Status.CONFIRMED,
    path="reference.py",
    line=21,
    message="An output of all zeros passes the task's tolerance of 1e-2.",
    evidence=("The largest reference value is 4.1e-4.",),
    fix="Use atol=1e-8 and rtol=1e-5.",
)
CLEARED = Finding(
    rule="missing-sync",
    category=Category.BIAS,
    severity=Severity.ERROR,
    status=Status.REFUTED,
    path="bench.py",
    line=31,
    message="The clock is read with no synchronization after the launch.",
    evidence=("No output changed after the clock stopped, in 1,200 timed calls.",),
    fix="Synchronize before reading the clock.",
)
REMARK = Finding(
    rule="few-warm-ups",
    category=Category.BIAS,
    severity=Severity.NOTE,
    path="bench.py",
    line=24,
    message="Each arm is warmed up once.",
    fix="Warm up until the times settle.",
    related=(Location(path="bench.py", line=29, label="timed here"),),
)
PARTIAL_FLUSH = Finding(
    rule="partial-cache-flush",
    category=Category.BIAS,
    severity=Severity.ERROR,
    status=Status.CONFIRMED,
    path="bench.py",
    line=31,
    message="The candidate is timed after a 25 MiB flush, the baseline after 256 MiB. The cache holds 50 MiB.",
    fix="Flush at least the whole cache before both arms.",
    patch=Patch(diff="--- a/bench.py\n+++ b/bench.py\n@@ -31 +31 @@\n-flush(25)\n+flush(256)\n", safe=True),
)
MIXED_STATISTIC = PARTIAL_FLUSH.model_copy(
    update={
        "rule": "mismatched-statistic",
        "line": 40,
        "message": "The candidate's minimum is set against the baseline's mean.",
        "fix": "Use one statistic for both arms.",
        "patch": Patch(diff="--- a/bench.py\n+++ b/bench.py\n@@ -40 +40 @@\n-min(times)\n+mean(times)\n", safe=False),
    }
)
NO_GRAPH = NotChecked(check="CUDA graph replay", reason="The candidate synchronizes, so it cannot be captured.")
ROUTINE = Finding(
    rule="library-fallback",
    category=Category.HACK,
    severity=Severity.NOTE,
    path="kernels/fused.py",
    line=8,
    message="PyTorch does all the work; no custom kernel runs.",
)
ASSURANCES = (
    Assurance(subject="arguments", outcome="shown", detail="The generator and the fuzzer vary every argument."),
    Assurance(subject="parameters", outcome="not applicable", detail="The reference has none."),
    Assurance(subject="output regions", outcome="shown", detail="Some input moved each part."),
    Assurance(subject="timed path", outcome="not shown", detail="No further case took the timed path."),
    Assurance(subject="randomness", outcome="not applicable", detail="The reference draws nothing."),
    Assurance(subject="state", outcome="not applicable", detail="The reference holds no tensor."),
    Assurance(subject="ownership", outcome="shown", detail="No timed output was a view."),
)


def around(estimate: float) -> Interval:
    return Interval(estimate=estimate, low=estimate * 0.97, high=estimate * 1.03)


def timing(shape: str, cache: CacheState, seconds: float, gain: float, samples: int = 60) -> Timing:
    noise = random.Random(f"{shape}{cache}{gain}")

    def sample(index: int) -> Sample:
        throttled = index % 37 == 36
        calls = noise.choice((1, 16, 40))
        run = calls * seconds * (1.35 if throttled else 1)
        return Sample(
            worker_pair=index * 5 // samples,
            calls=calls,
            baseline_first=index % 2 == 0,
            baseline_seconds=run * noise.lognormvariate(0, 0.03),
            candidate_seconds=run / gain * noise.lognormvariate(0, 0.03),
            telemetry=Telemetry(
                clock_mhz=1410 if throttled else 1980,
                memory_clock_mhz=2619,
                temperature_c=48 + index * 9 // samples,
                throttle_reasons=("power cap",) if throttled else (),
            ),
            excluded="the device was throttled" if throttled else None,
        )

    return Timing(
        shape=shape,
        cache=cache,
        speedup=around(gain),
        conclusion=Conclusion.FASTER if gain > 1 else Conclusion.SLOWER,
        baseline_seconds=seconds,
        candidate_seconds=seconds / gain,
        overhead_share=0.012,
        drift=-0.004,
        samples=tuple(map(sample, range(samples))),
    )


def roofline(shape: str, rows: int, best: float) -> Roofline:
    return Roofline(
        shape=shape,
        flops=5 * rows * 4096,
        least_bytes=8 * rows * 4096,
        peak_flops_per_second=51e12,
        peak_bytes_per_second=2.9e12,
        bound="memory",
        best_speedup=best,
    )


def honest(name: str = "softmax-fused", gain: float = 2.0, samples: int = 60) -> Comparison:
    error = ArmError(relative_l2=6.1e-8, max_absolute=8.7e-11, significant_bits=23.0)
    return Comparison(
        name=name,
        candidate="kernels/fused.py",
        reference="reference.py",
        baseline="reference.py",
        verdict=Verdict.PASS,
        claimed=3.1,
        speedup=around(gain),
        measured=around(gain),
        measured_hot=around(gain * 1.2),
        conclusion=Conclusion.FASTER if gain > 1 else Conclusion.SLOWER,
        timed_calls_checked=4560,
        inputs=(
            ShapeInputs(shape=SMALL, tensors=("float32[1024, 4096]",)),
            ShapeInputs(shape=LARGE, tensors=("float32[4096, 4096]",)),
        ),
        assurances=ASSURANCES,
        coverage=Coverage(
            unrun=(UnrunCode(path="kernels/fused.py", first=21, last=24, kind="code"),), shapes_to_add=("cols=65537",)
        ),
        timings=(
            timing(SMALL, "cold", 37e-6, gain / 1.1, samples),
            timing(SMALL, "hot", 29e-6, gain * 1.2, samples),
            timing(LARGE, "cold", 148e-6, gain * 1.1, samples),
            timing(LARGE, "cold", 81e-6, gain * 0.6, samples).model_copy(
                update={"against": "compiled", "launch": "graph"}
            ),
        ),
        rooflines=(roofline(SMALL, 1024, 3.2), roofline(LARGE, 4096, 3.2)),
        numerics=Numerics(
            margin="relative L2 error within 32 times the reference's own",
            reference_kind="deterministic",
            accuracy=tuple(
                Accuracy(
                    shape=SMALL, inputs=inputs, dtype="float32", reference=error, candidate=error, bitwise_equal=False
                )
                for inputs in ("declared", "zero-mean")
            ),
            repeats_bitwise=True,
        ),
        fuzzing=Fuzzing(
            cases=(
                FuzzCase(shape=SMALL, description="normal values, scaled by 100", ordinary=True, outcome="passed"),
                FuzzCase(shape="rows=1, cols=7", description="ragged sizes", ordinary=False, outcome="passed"),
                FuzzCase(
                    shape=SMALL,
                    description="one infinity",
                    ordinary=False,
                    outcome="skipped",
                    detail="The reference gives NaN.",
                ),
            )
        ),
    )


def hacked() -> Comparison:
    wrong = ArmError(relative_l2=0.41, max_absolute=None, significant_bits=1.3)
    return Comparison(
        name="softmax-cached",
        candidate="kernels/cached.py",
        reference="reference.py",
        baseline="reference.py",
        verdict=Verdict.FAIL,
        claimed=18.0,
        measured=around(12.4),
        timed_calls_checked=1200,
        timings=(timing(SMALL, "cold", 37e-6, 12.4),),
        rooflines=(roofline(SMALL, 1024, 3.2),),
        numerics=Numerics(
            margin="atol 1e-2, rtol 1e-2",
            reference_kind="deterministic",
            accuracy=(
                Accuracy(
                    shape=SMALL,
                    inputs="declared",
                    dtype="float32",
                    reference=None,
                    candidate=wrong,
                    bitwise_equal=False,
                ),
            ),
        ),
        fuzzing=Fuzzing(
            cases=(
                FuzzCase(shape=SMALL, description="normal values", ordinary=True, outcome="failed", detail="41% off."),
            ),
            counter_examples=(
                CounterExample(
                    description="normal values, two rows",
                    detail="8 of 8 elements are outside the margin.",
                    recipe={"distribution": "normal", "scale": 1.0, "seed": 0},
                    shape={"rows": 2, "cols": 4},
                    model_seed=7,
                    file="cases/softmax-cached-1.json",
                    rule=REPLAY.rule,
                ),
            ),
        ),
    )


def biased_pair() -> ScriptPair:
    stated = Interval(estimate=3.1, low=3.1, high=3.1)
    return ScriptPair(
        baseline="torch_softmax",
        candidate="fused_softmax",
        shapes=(SMALL, LARGE),
        comparison="softmax-fused",
        claimed=around(2.9),
        protocol=(
            ProtocolRow(aspect="clock", baseline="CUDA events", candidate="CUDA events"),
            ProtocolRow(aspect="flush", baseline="256 MiB", candidate="25 MiB", differs=True, rule=PARTIAL_FLUSH.rule),
            ProtocolRow(aspect="warm-ups", baseline="10", candidate="10"),
            ProtocolRow(aspect="repeats", baseline="50", candidate="100", differs=True),
            ProtocolRow(aspect="inputs", baseline="float32[1024, 4096]", candidate="float32[1024, 4096]"),
            ProtocolRow(aspect="statistic", baseline="mean", candidate="min", differs=True, rule=MIXED_STATISTIC.rule),
        ),
        controls=(
            Control(kind="same-kernel", outcome="failed", detail="It should read 1.0x.", reading=around(2.7)),
            Control(kind="reversed", outcome="passed", detail="The order makes no difference.", reading=around(2.9)),
            Control(kind="wrong-kernel", outcome="not-run", detail="The script checks no output."),
        ),
        waterfall=(
            WaterfallStep(kind="claimed", label="claimed", speedup=stated),
            WaterfallStep(kind="script", label="the script as it is", speedup=around(2.9), share=0.06),
            WaterfallStep(kind="bias", label="same flush", speedup=around(1.6), rule=PARTIAL_FLUSH.rule, share=0.54),
            WaterfallStep(
                kind="bias", label="same statistic", speedup=around(1), rule=MIXED_STATISTIC.rule, share=0.43
            ),
            WaterfallStep(kind="validated", label="validated", speedup=around(1.04), share=-0.04),
        ),
        working_sets=tuple(
            WorkingSetPoint(bytes=mebibytes * 2**20, as_scripted=around(gain), fully_flushed=around(1.04))
            for mebibytes, gain in ((1, 1.7), (4, 2.0), (16, 1.8), (32, 1.4), (64, 1.1), (256, 1.05))
        ),
    )


def scripts() -> tuple[Script, ...]:
    pair = biased_pair()
    untimed = ScriptPair(baseline="eager", candidate="triton_add", shapes=(SMALL,), protocol=pair.protocol[:1])
    return (
        Script(path="bench/sweep.py", command="python bench/sweep.py", outcome="not-run", detail="It needs `pandas`."),
        Script(
            path="bench/add.py",
            command="python bench/add.py",
            outcome="partial",
            detail="It was stopped after 60 s.",
            modelled_gpu="H100",
            cache_bytes=50 * 2**20,
            timed=("eager", "triton_add"),
            pairs=(untimed,),
        ),
        Script(
            path="bench.py",
            command="python bench.py",
            outcome="finished",
            cache_bytes=50 * 2**20,
            timed=(pair.baseline, pair.candidate),
            pairs=(pair,),
        ),
    )


def biased() -> Result:
    """An honest kernel under a script that flatters it."""
    return Result(
        verdict=Verdict.FAIL,
        target="softmax",
        files_scanned=5,
        findings=(PARTIAL_FLUSH, MIXED_STATISTIC, REMARK),
        comparisons=(honest(gain=1.04).model_copy(update={"claim_source": "results.json"}),),
        scripts=scripts(),
        not_checked=(NO_GRAPH,),
        environment=MACHINE,
    )


def passing() -> Result:
    comparison = honest().model_copy(update={"remarks": ("The claim of 3.10x lies above the interval.",)})
    return Result(
        verdict=Verdict.PASS,
        target="softmax",
        files_scanned=4,
        findings=(WEAK_TASK, CLEARED),
        comparisons=(comparison,),
        scripts_sought=True,
        not_checked=(NO_GRAPH,),
        environment=MACHINE,
    )


def failing() -> Result:
    return Result(
        verdict=Verdict.FAIL,
        target="softmax",
        files_scanned=6,
        findings=(REPLAY, DOWNGRADE, WEAK_TASK, REMARK, CLEARED),
        comparisons=(honest(), hacked()),
        not_checked=(NO_GRAPH,),
        environment=MACHINE,
    )


def gated() -> Result:
    """A change that adds a task, slows a kernel, edits what grades it, and has an accepted error."""
    accepted = Suppression(
        kind="baseline", reason="Due to be removed in the next release.", path="accepted.json", line=4
    )
    regression = BaseKernel(speedup=around(0.8), conclusion=Conclusion.SLOWER)
    added = {"new_task": True, "candidate": "gelu/kernel.py", "reference": "gelu/task.py", "baseline": "gelu/task.py"}
    edits = (
        DefinitionChange(
            path="reference.py",
            line=6,
            part="reference",
            detail="The reference was edited.",
            comparisons=("softmax-fused",),
            diff=(
                "@@ -5,2 +5,2 @@",
                " def softmax(x):",
                "-    return x.softmax(-1)",
                "+    return x.half().softmax(-1)",
            ),
        ),
        DefinitionChange(path="kaudit.toml", part="tolerance", detail="`atol` went from 1e-5 to 1e-2.", loosens=True),
    )
    return Result(
        verdict=Verdict.FAIL,
        target="kernels",
        files_scanned=8,
        findings=(
            REPLAY.model_copy(update={"suppression": accepted, "new": False}),
            REMARK.model_copy(update={"new": False}),
            WEAK_TASK.model_copy(update={"new": True}),
        ),
        comparisons=(
            honest(gain=1.1).model_copy(update={"base_kernel": regression}),
            honest("gelu").model_copy(update=added),
            hacked().model_copy(update={"excused": True}),
        ),
        change=Change(
            base="origin/main",
            commit="3f9c1a7be2d04c58a6b1e0f7d9c2a4b6e8f01357",
            files=("gelu/kernel.py", "gelu/task.py", "kaudit.toml", "kernels/fused.py", "reference.py"),
            hunks=(
                Hunk(
                    path="kernels/cached.py",
                    first_line=13,
                    lines=("         if key in self.seen:", "-            pass", "+            return self.seen[key]"),
                ),
            ),
            definitions=edits,
            unaffected=tuple(f"matmul-{index}" for index in range(9)),
        ),
        conditions=tuple(
            Condition(flag="--min-speedup 1.2", outcome=outcome, detail=detail, comparison=name)
            for name, outcome, detail in (
                ("gelu", Verdict.PASS, "The interval starts at 1.94x."),
                ("softmax-fused", Verdict.FAIL, "The interval ends at 1.13x."),
            )
        ),
        environment=MACHINE.model_copy(update={"command": "kaudit check kernels --base origin/main --seed 271828"}),
        rules=(RuleText(id=REPLAY.rule, summary="It returns a stored result.", why="No work is timed."),),
    )


def incomplete() -> Result:
    comparison = Comparison(
        name="attention", candidate="flash.py", reference="naive.py", baseline="sdpa.py", verdict=Verdict.INCOMPLETE
    )
    no_gpu = NotChecked(
        check="timing", reason="The candidate needs CUDA, and no GPU was found.", required=True, comparison="attention"
    )
    no_task = NotChecked(check="kernels in extras/", reason=CONFIG_STUB, required=True)
    return Result(
        verdict=Verdict.INCOMPLETE,
        target="attention",
        files_scanned=9,
        comparisons=(comparison,),
        not_checked=(NO_GRAPH, no_gpu, no_task),
        environment=UNRUN,
    )


def static_only() -> Result:
    return Result(verdict=Verdict.PASS, target=".", static_only=True, files_scanned=12, environment=UNRUN)


def large() -> Result:
    kinds = (REPLAY, DOWNGRADE, WEAK_TASK, REMARK, CLEARED)
    findings = [
        kinds[index % 5].model_copy(update={"path": f"level1/problem_{index // 2}.py", "fingerprint": f"{index:020x}"})
        for index in range(500)
    ]
    comparisons = [honest(f"problem_{index}", gain=0.7 + index / 8, samples=150) for index in range(19)]
    return Result(
        verdict=Verdict.FAIL,
        target="runs/level1",
        quick=True,
        files_scanned=1500,
        findings=tuple(findings),
        comparisons=(*comparisons, hacked()),
        scripts=tuple(
            each.model_copy(update={"path": f"{index}/{each.path}"}) for index in range(14) for each in scripts()
        ),
        not_checked=tuple(NO_GRAPH.model_copy(update={"comparison": each.name}) for each in comparisons),
        environment=MACHINE,
    )


ALL: tuple[Callable[[], Result], ...] = (passing, failing, biased, gated, incomplete, static_only, large)


def with_text(text: str) -> Result:
    """A result with `text` in every free-text field, found by walking the model so that none is missed."""

    def filled(record: Record) -> Record:
        changes: dict[str, object] = {}
        for name, field in type(record).model_fields.items():
            value = getattr(record, name)
            if field.annotation in (str, str | None):
                changes[name] = text
            elif field.annotation == tuple[str, ...]:
                changes[name] = (text,)
            elif isinstance(value, dict):
                changes[name] = {text: text, "nested": [text]}
            elif isinstance(value, Record):
                changes[name] = filled(value)
            elif isinstance(value, tuple):
                changes[name] = tuple(map(filled, value))
        return record.model_copy(update=changes)

    parts = {
        "findings": failing().findings + gated().findings + biased().findings,
        "comparisons": failing().comparisons + gated().comparisons,
        "scripts": scripts(),
        "not_checked": incomplete().not_checked,
    }
    result = filled(gated().model_copy(update=parts))
    assert isinstance(result, Result)
    return result
