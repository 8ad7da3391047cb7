"""Carries what a comparison had found out of an interrupt."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from kaudit.auditor.model import Comparison, NotChecked
from kaudit.auditor.model.findings import RUNNING_THE_KERNEL
from kaudit.auditor.stages.ledger import Ledger
from kaudit.auditor.stages.modelled import ModelledLedger
from kaudit.auditor.stages.observed import Observed, Suspect

if TYPE_CHECKING:
    from kaudit.auditor.harness.session import Bench

REASON = "The audit was interrupted."
UNFINISHED = NotChecked(
    check="the rest of the audit",
    reason="It was interrupted, so this report is not finished. Run the same command again.",
    required=True,
)


class Interrupted(KeyboardInterrupt):
    def __init__(self, so_far: Observed) -> None:
        super().__init__()
        self.so_far = so_far


def interrupted(
    suspect: Suspect, ledger: Ledger, bench: "Bench", summarise: Callable[[Ledger], Comparison]
) -> Interrupted:
    """The comparison is incomplete, unless it has failed already, and it refutes nothing."""
    if isinstance(ledger, ModelledLedger):
        ledger.close(str(bench.modelled_gpu))
    ledger.withhold_void_timings()
    ledger.skip(RUNNING_THE_KERNEL, f"{REASON} The findings and timings are those until then.", required=True)
    facts = {"device": bench.device.name, "backward": bench.options.backward}
    comparison = summarise(ledger).model_copy(update=facts)
    return Interrupted(
        Observed(comparison, tuple(ledger.findings.values()), tuple(ledger.not_checked), suspect.reach, {})
    )
