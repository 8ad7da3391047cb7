"""Suppressions and accepted findings. They come only from sources that the audited code's author did not write."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.gate.fingerprints import INLINE_SUPPRESSION, Fingerprints, is_proof
from kaudit.auditor.gate.selection import check_selection, leaving_out
from kaudit.auditor.model import Finding, Status, Suppression
from kaudit.auditor.options import Options
from kaudit.auditor.source.roles import matches
from kaudit.rules.registry import all_rules


def check_suppressions(config: LoadedConfig, options: Options) -> None:
    check_selection(config, options)
    for each in config.settings.suppress:
        if each.rule not in {rule.id for rule in all_rules()}:
            raise config.error(each.rule, f"`suppress`: there is no rule {each.rule!r}; `kaudit rules` lists them")


def inline_suppressions(source: Fingerprints, path: str) -> Iterator[tuple[str, Suppression]]:
    """Each with the fingerprint that it covers: that of its own line, or of the next if it stands alone."""
    for number, line in enumerate(source.lines(path), 1):
        if (found := INLINE_SUPPRESSION.search(line)) and (reason := found[2].strip()):
            covered = number if line[: found.start()].strip() else number + 1
            for rule in found[1].split(","):
                suppression = Suppression(kind="inline", reason=reason, path=path, line=number)
                yield source.at(rule.strip(), path, covered), suppression


@dataclass(frozen=True)
class Waivers:
    config: LoadedConfig | None
    """None if the only configuration is the audited repo's own."""
    config_path: str
    source: Fingerprints
    """The revision whose comments count."""
    accepted: Mapping[str, Suppression]
    options: Options
    _inline: dict[str, dict[str, Suppression]] = field(default_factory=dict)

    def covering(self, finding: Finding) -> Suppression | None:
        if finding.status is Status.REFUTED or finding.fingerprint is None:
            return None
        if accepted := self.accepted.get(finding.fingerprint):
            return accepted
        # Someone who dismissed a suspicion has not seen the proof.
        if is_proof(finding):
            return None
        if left_out := leaving_out(finding, self.options, self.config, self.config_path):
            return left_out
        if self.config is None:
            return None
        for each in self.config.settings.suppress:
            if each.rule == finding.rule and matches(finding.path, each.path):
                line = self.config.line_of(each.rule)
                return Suppression(kind="config", reason=each.reason, path=self.config_path, line=line)
        if not self.config.settings.inline_suppressions:
            return None
        if finding.path not in self._inline:
            self._inline[finding.path] = dict(inline_suppressions(self.source, finding.path))
        return self._inline[finding.path].get(finding.fingerprint)
