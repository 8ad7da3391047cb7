from types import SimpleNamespace

import pytest

from kaudit.auditor.devices.base import Rates
from kaudit.auditor.judge.pilot import run_pilot
from kaudit.auditor.model import Sample, Telemetry
from kaudit.auditor.options import Options

TIMES = ("baseline_seconds", "candidate_seconds", "control_seconds")


class Scripted:
    """A sampler with exact times. `slowed` names the sample, and the time in it, that takes 30 ms longer.

    In the first `contended` samples the device reports neighbours, and every call takes 5 ms longer.
    """

    def __init__(self, call, call_bytes, *, quick, gain=1, control=4e-4, slowed=(None, None), contended=0):
        device = SimpleNamespace(
            pool_bytes=128 << 20,
            cache_bytes=32 << 20,
            free_memory=lambda: 64 << 30,
            through_host=False,
            nominal_rates=Rates(60e9, 1e9, 1e9),
        )
        session = SimpleNamespace(
            device=device, context=SimpleNamespace(options=Options(quick=quick), for_rewards=False)
        )
        self.reference = SimpleNamespace(
            session=session, call_bytes=call_bytes, weight_bytes=0, has_cacheable_weights=False
        )
        self.seconds_a_call = dict(zip(TIMES, (gain * call, call, 0), strict=True))
        self.control, self.slowed, self.contended, self.lengths = control, slowed, contended, []
        self.plan, self.counted = run_pilot(self, None, 100)

    def sample(self, arms, calls, cache, baseline_first, warm_up=False):
        is_contended = len(self.lengths) < self.contended
        delay = 5e-3 * is_contended
        times = {
            name: self.control
            + calls * (seconds and seconds + delay)
            + 0.03 * (self.slowed == (len(self.lengths), name))
            for name, seconds in self.seconds_a_call.items()
        }
        self.trusted_seconds = 3 * times["baseline_seconds"]
        self.lengths += [] if warm_up else [calls]
        telemetry = Telemetry(other_processes=3 * is_contended)
        return Sample(worker_pair=0, calls=calls, baseline_first=baseline_first, telemetry=telemetry, **times)


@pytest.mark.parametrize("time", TIMES)
@pytest.mark.parametrize("quick", [True, False])
@pytest.mark.parametrize(("call", "call_bytes"), [(1.1e-3, 2 << 20), (9e-3, 200 << 20)])
def test_one_disturbed_sample_hardly_lengthens_a_run_and_leaves_the_plan(call, call_bytes, quick, time):
    calm = Scripted(call, call_bytes, quick=quick)
    for number in range(len(calm.lengths)):
        disturbed = Scripted(call, call_bytes, quick=quick, slowed=(number, time))
        assert max(disturbed.lengths) <= 1.5 * max(calm.lengths)
        assert disturbed.plan.calls == calm.plan.calls


@pytest.mark.parametrize(("gain", "control", "calls"), [(1, 4e-4, 19), (1, 4e-3, 59), (10, 4e-4, 54)])
def test_a_lasting_cost_or_gap_does_lengthen_the_runs(gain, control, calls):
    assert Scripted(1.1e-3, 2 << 20, quick=False, gain=gain, control=control).plan.calls == calls


def test_a_calm_quick_pilot_repeats_no_sample():
    assert Scripted(1.1e-3, 2 << 20, quick=True).lengths == [1, 10, 10, 10]


@pytest.mark.parametrize("slowed", [(None, None), (0, "baseline_seconds"), (1, "candidate_seconds")])
def test_first_two_samples_count_whatever_their_figures_if_runs_stay_one_call(slowed):
    counted = Scripted(9e-3, 2 << 20, quick=True, slowed=slowed).counted
    assert [(each.calls, each.baseline_first) for each in counted] == [(1, True), (1, False)]


@pytest.mark.parametrize("contended", [2, 3])
def test_a_burst_at_the_start_does_not_leave_a_short_kernel_runs_of_one_call(contended):
    assert Scripted(1.1e-3, 2 << 20, quick=True, contended=contended).plan.calls == 10


def test_samples_of_another_length_do_not_count():
    assert Scripted(1.1e-3, 2 << 20, quick=True).counted == []
