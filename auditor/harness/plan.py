"""How much is measured. Fixed from a discarded pilot: stopping once an interval looks tight costs coverage."""

import math
from dataclasses import dataclass

RUN_SECONDS = 0.02
"""In the faster arm. Waking a worker costs a few hundred microseconds, and nothing is subtracted."""
MOST_CALLS = 2048
LONGER_RUN_POOLS = 3
_LONGEST_RUN_SECONDS = 0.35
_UNBEARABLE_RUN_SECONDS = 2.0
COSTLY_SAMPLE_SECONDS = 0.1
_TIMING_SECONDS, _NOISY_TIMING_SECONDS = 8.0, 20.0
_PAIRS, _USUAL_FEWEST_PAIRS, _QUICK_PAIRS, _FEWEST_PAIRS = 8, 5, 4, 3
_MOST_SAMPLES, _USUAL_FEWEST_SAMPLES = 10, 4
_UNCOUNTED_RUNS = 1.5
"""The warm-up and the short runs of each pair, in full runs."""


@dataclass(frozen=True)
class Plan:
    pairs: int
    samples: int
    """Cold ones for each pair; an even number, so that both orders occur equally often."""
    calls: int
    hot_calls: int
    """0 when one call does not fit into the cache."""
    costly: bool = False
    spare_pairs: int = 0
    """Taken only while the baseline's own times show that the machine is disturbed."""

    @property
    def hot_samples(self) -> int:
        return 0 if not self.hot_calls else 4 if self.samples > _USUAL_FEWEST_SAMPLES else 2


def needs_longer_runs(baseline_seconds: float, candidate_seconds: float) -> bool:
    """A run's fixed cost pulls a ratio down the more the larger it is, and short calls have a cost each besides."""
    return baseline_seconds > (1.5 if candidate_seconds < 2e-3 else 3) * candidate_seconds


def run_length(
    baseline_seconds: float, candidate_seconds: float, most: int, *, longer: bool = False, quick: bool = False
) -> int:
    """Calls in a run. A quick candidate makes runs longer; a stalling one has to be very slow to make them shorter."""
    usual = RUN_SECONDS / (2 if quick else 1)
    for_baseline = math.ceil(usual / baseline_seconds)
    wanted = usual * (2 if longer else 1)
    for_candidate = min(math.ceil(wanted / candidate_seconds), int(_LONGEST_RUN_SECONDS / baseline_seconds))
    bearable = int(_UNBEARABLE_RUN_SECONDS / candidate_seconds)
    return max(min(max(for_baseline, for_candidate), bearable, most, MOST_CALLS), 1)


def make_plan(calls: int, hot_most: int, sample_seconds: float, allowed_seconds: float, *, quick: bool) -> Plan:
    """`sample_seconds` must come from trusted code alone, so that no candidate can stall its way to fewer samples."""
    hot_calls = min(calls, hot_most)
    extra = _UNCOUNTED_RUNS + 2 * hot_calls / calls
    pairs, samples = _QUICK_PAIRS, _USUAL_FEWEST_SAMPLES
    if not quick:
        runs_wanted = _TIMING_SECONDS / sample_seconds
        pairs = _clamped(runs_wanted / (samples + extra), _USUAL_FEWEST_PAIRS, _PAIRS)
        samples = _clamped(runs_wanted / pairs - extra, samples, _MOST_SAMPLES) // 2 * 2
    runs_allowed = allowed_seconds / sample_seconds
    if pairs * (samples + extra) > runs_allowed:
        samples = 2
        pairs = _clamped(runs_allowed / (samples + extra), _FEWEST_PAIRS, pairs)
    affordable = min(runs_allowed, _NOISY_TIMING_SECONDS / sample_seconds) / (samples + extra)
    spare = 0 if quick else _clamped(affordable - pairs, 0, 2 * _PAIRS)
    return Plan(pairs, samples, calls, hot_calls, sample_seconds > COSTLY_SAMPLE_SECONDS, spare)


def _clamped(value: float, least: int, most: int) -> int:
    return min(max(int(value), least), most)
