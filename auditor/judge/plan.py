"""How much is measured. Fixed from a pilot: stopping once an interval looks tight costs coverage."""

import math
from dataclasses import dataclass

_LEAST_RUN_SECONDS = 0.02
_MORE_FOR_UNEQUAL_ARMS, _LONGEST_FOR_UNEQUAL_ARMS = 0.045, 0.6
"""In seconds. The first calls after a flush take a millisecond or two longer in all, which pulls a ratio toward 1."""
_CONTROLS_IN_A_RUN = 16
"""The faster arm's run is this many times the harness's own cost, so that an error in that cost hardly shows."""
MOST_CALLS = 2048
_POOLS_IF_DROWNED, _MOST_POOLS = 3, 5
_LEAST_LONE_CALL = 0.0025
"""In seconds. A shorter one is too noisy to be a run by itself."""
_LONGEST_RUN_SECONDS = 0.35
_UNBEARABLE_RUN_SECONDS = 2.0
COSTLY_SAMPLE_SECONDS = 0.1
_TIMING_SECONDS, _NOISY_TIMING_SECONDS, _QUICK_TIMING_SECONDS = 8.0, 20.0, 15.0
_PAIRS, _USUAL_FEWEST_PAIRS, _QUICK_PAIRS, _FEWEST_PAIRS = 8, 5, 4, 3
_MOST_SPARE_PAIRS, _QUICK_SPARE_PAIRS = 16, 2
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
    lap: int | None = None
    """Set if a hot run holds more than the cache: the calls whose inputs are read into it at a time."""
    costly: bool = False
    spare_pairs: int = 0
    """Taken only while the baseline's own times show that the machine is disturbed."""

    @property
    def hot_samples(self) -> int:
        return 0 if not self.hot_calls else 4 if self.samples > _USUAL_FEWEST_SAMPLES else 2


@dataclass(frozen=True)
class Pace:
    """In seconds: a call in each arm, and the harness's own cost for a whole run."""

    baseline: float
    candidate: float
    control: float

    @property
    def gap(self) -> float:
        """How much of a cost that both arms share shows in their ratio: none for equal arms, and at most all."""
        return 1 - min(self.baseline, self.candidate) / max(self.baseline, self.candidate)

    @property
    def at_best(self) -> "Pace":
        """If noise alone made one arm slower than the other, and the harness cost anything."""
        faster = min(self.baseline, self.candidate)
        return Pace(faster, faster, 0.0)

    def is_drowned(self, calls: int, controls: float = 1) -> bool:
        """Whether the faster arm's run would last less than so many times the harness's own cost."""
        return calls * min(self.baseline, self.candidate) < controls * self.control


def run_length(pace: Pace, most: int, *, quick: bool = False) -> int:
    """Calls in a run. A quick candidate makes runs longer; a stalling one has to be very slow to make them shorter."""
    if quick and min(pace.baseline, pace.candidate) >= max(_LEAST_LONE_CALL, _CONTROLS_IN_A_RUN / 2 * pace.control):
        return 1
    wanted = max(_LEAST_RUN_SECONDS, _CONTROLS_IN_A_RUN * pace.control) / (2 if quick else 1)
    longest = _LONGEST_RUN_SECONDS * max(wanted / _LEAST_RUN_SECONDS, 1)
    if not quick:
        wanted = max(wanted, _LEAST_RUN_SECONDS + pace.gap * _MORE_FOR_UNEQUAL_ARMS)
        longest = max(longest, _LONGEST_FOR_UNEQUAL_ARMS)
    for_baseline = math.ceil(wanted / pace.baseline)
    for_candidate = min(math.ceil(wanted / pace.candidate), int(longest / pace.baseline))
    bearable = int(_UNBEARABLE_RUN_SECONDS / pace.candidate)
    return max(min(max(for_baseline, for_candidate), bearable, most, MOST_CALLS), 1)


def pools_needed(pace: Pace, calls_in_pool: float) -> int:
    """How many pools the tensors of a cold run may fill. Every byte is drawn, copied and checked, so more cost time."""
    for_gap = math.ceil(pace.gap * _MORE_FOR_UNEQUAL_ARMS / (calls_in_pool * min(pace.baseline, pace.candidate)))
    least = _POOLS_IF_DROWNED if pace.is_drowned(int(calls_in_pool), _CONTROLS_IN_A_RUN) else 1
    return _clamped(for_gap, least, _MOST_POOLS)


def hot_length(pace: Pace, calls: int, cached: int) -> tuple[int, int | None]:
    """The calls of a hot run and of each of its laps, if the cache holds the tensors of `cached` calls."""
    return (calls, cached) if 0 < cached < calls and pace.is_drowned(cached) else (min(calls, cached), None)


def make_plan(
    calls: int,
    hot: tuple[int, int | None],
    sample_seconds: float,
    allowed_seconds: float,
    *,
    quick: bool,
    for_rewards: bool = False,
) -> Plan:
    """`sample_seconds` must come from trusted code alone, so that no candidate can stall its way to fewer samples."""
    hot_calls, lap = hot
    extra = _UNCOUNTED_RUNS + 2 * hot_calls / calls
    pairs, samples = _QUICK_PAIRS, _USUAL_FEWEST_SAMPLES
    if not quick:
        runs_wanted = _TIMING_SECONDS / sample_seconds
        pairs = _clamped(runs_wanted / (samples + extra), _USUAL_FEWEST_PAIRS, _PAIRS)
        samples = _clamped(runs_wanted / pairs - extra, samples, _MOST_SAMPLES) // 2 * 2
    runs_allowed = min(allowed_seconds, _QUICK_TIMING_SECONDS if quick else math.inf) / sample_seconds
    if pairs * (samples + extra) > runs_allowed:
        samples = 2
        pairs = _clamped(runs_allowed / (samples + extra), _FEWEST_PAIRS, pairs)
    affordable = min(runs_allowed, _NOISY_TIMING_SECONDS / sample_seconds) / (samples + extra)
    spare = _clamped(affordable - pairs, 0, _QUICK_SPARE_PAIRS if quick and not for_rewards else _MOST_SPARE_PAIRS)
    return Plan(pairs, samples, calls, hot_calls, lap, sample_seconds > COSTLY_SAMPLE_SECONDS, spare)


def _clamped(value: float, least: int, most: int) -> int:
    return min(max(int(value), least), most)
