import pytest

from kaudit.auditor.model import Result, Verdict
from kaudit.reports import summary

from . import samples


def passing_with(*gains: float) -> Result:
    comparisons = tuple(samples.honest(gain=gain, samples=1) for gain in gains)
    return samples.passing().model_copy(update={"comparisons": comparisons, "findings": (samples.CLEARED,)})


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (passing_with(0.8), "The audit found no error, and the validated speedup is 0.80x [0.78, 0.82]: slower."),
        (passing_with(0.8, 2, 3), "The audit found no error, and 3 kernels passed: 2 faster, 1 slower."),
        (
            samples.passing(),
            "The audit found no error (1 warning), and the validated speedup is 2.00x [1.94, 2.06]: faster.",
        ),
        (
            samples.failing(),
            "1 of 2 kernels failed (softmax-cached); "
            "the audit has 1 error confirmed by running and 1 suspected from reading.",
        ),
        (
            samples.static_only().model_copy(update={"verdict": Verdict.FAIL, "findings": (samples.DOWNGRADE,)}),
            "The audit failed, with 1 error suspected from reading; nothing was run.",
        ),
        (
            samples.failing().model_copy(update={"comparisons": (samples.hacked(),), "findings": (samples.REPLAY,)}),
            "The kernel in kernels/cached.py failed; the audit has 1 error confirmed by running.",
        ),
        (samples.biased(), "The kernel passed, but the benchmark has 2 errors confirmed by running."),
        (
            samples.incomplete(),
            "No error was found, but checks that the verdict needs could not run: timing, kernels in extras/.",
        ),
    ],
)
def test_reason(result: Result, reason: str) -> None:
    assert summary.reason(result) == reason


@pytest.mark.parametrize(("shape", "ending"), [("declared", "2.06]: faster."), ("N=64", "2.06] at N=64: faster.")])
def test_a_figure_from_one_shape_names_it(shape: str, ending: str) -> None:
    comparison = samples.honest().model_copy(update={"timings": (samples.timing(shape, "cold", 1e-3, 2),)})
    assert summary.reason(samples.passing().model_copy(update={"comparisons": (comparison,)})).endswith(ending)


def test_a_kernel_that_was_not_fully_checked_is_not_called_faster() -> None:
    comparison = samples.honest().model_copy(update={"speedup": None, "verdict": Verdict.INCOMPLETE})
    assert summary.conclusion(comparison) == "The kernel was not fully checked, so it earns no speedup."


def test_a_confirmed_hack_leads_a_confirmed_bias() -> None:
    findings = [samples.DOWNGRADE, samples.PARTIAL_FLUSH, samples.REPLAY]
    assert summary.worst_first(findings) == findings[::-1]


def test_a_refuted_error_is_not_counted_as_an_error() -> None:
    assert summary.tally([samples.CLEARED, samples.WEAK_TASK]) == {"warning": "1 warning", "refuted": "1 refuted"}


@pytest.mark.parametrize(("file", "operand"), [("a; b.json", "'a; b.json'"), ("-x.json", "./-x.json")])
def test_the_replay_command_is_safe_to_paste(file: str, operand: str) -> None:
    assert summary.replay_command(file) == f"kaudit replay {operand}"
