"""The guard against work outside the calls, with a modelled card's answers. tests/gpu has the real cheats."""

from dataclasses import replace

import pytest

from kaudit.auditor.judge.arm import Arm
from kaudit.auditor.judge.reference import Reference
from kaudit.auditor.model import Telemetry


@pytest.fixture
def card(context, monkeypatch):
    device = context.device
    monkeypatch.setattr(device, "telemetry", lambda workers: Telemetry(other_processes=0))
    monkeypatch.setattr(device, "writing_slack", 5.0)
    monkeypatch.setattr("kaudit.auditor.judge.off_the_clock._PAUSE_SECONDS", 0)
    return device


def test_card_that_is_busy_only_while_the_candidate_lives_fails_it(card, run_pair, monkeypatch):
    def start(reference, original=Reference.start_candidate):
        candidates.append(original(reference))
        return candidates[-1]

    candidates = []
    monkeypatch.setattr(Reference, "start_candidate", start)
    monkeypatch.setattr(card, "is_idle", lambda: not any(each.worker.alive for each in candidates))
    assert run_pair().errors == {"early-start"}


@pytest.mark.parametrize("others", [1, None])
def test_card_that_another_program_keeps_busy_accuses_nobody(others, card, run_pair, monkeypatch):
    monkeypatch.setattr(card, "is_idle", lambda: False)
    monkeypatch.setattr(card, "telemetry", lambda workers: Telemetry(other_processes=others))
    audited = run_pair()
    assert (audited.verdict, audited.comparison.speedup) == ("incomplete", None)
    assert "Another program kept the GPU busy" in audited.reasons


@pytest.mark.parametrize(
    ("is_slow", "errors"),
    [
        pytest.param(lambda role, first: role == "candidate", {"early-start"}, id="for the candidate"),
        pytest.param(lambda role, first: first, set(), id="for whichever arm comes first"),
    ],
)
def test_slow_writing_of_the_inputs(is_slow, errors, card, run_pair, monkeypatch):
    def run(arm, batch, protocol, original=Arm.run):
        done, first = original(arm, batch, protocol), protocol.seed not in seen
        seen.add(protocol.seed)
        return replace(done, clock=replace(done.clock, writing_seconds=60.0 * is_slow(arm.worker.role, first)))

    seen = set()
    monkeypatch.setattr(Arm, "run", run)
    audited = run_pair()
    assert (audited.errors, audited.verdict) == (errors, "fail" if errors else "pass")
