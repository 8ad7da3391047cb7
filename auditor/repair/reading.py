"""Reads one script for its biases, and finds the arms that a finding is about."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from kaudit.auditor.model import Category, Finding, Severity, Status
from kaudit.auditor.model.findings import TIMED_HERE
from kaudit.auditor.repair.draft import Draft
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow.events import Site
from kaudit.auditor.source.project import Project
from kaudit.auditor.source.protocol import Place, Protocol, TimedArm
from kaudit.auditor.source.timing.reading import read_protocols
from kaudit.auditor.source.timing.regions import Region
from kaudit.rules.base import Hit
from kaudit.rules.options import ScanOptions
from kaudit.rules.registry import all_rules
from kaudit.rules.repairs.code import Code
from kaudit.rules.repairs.fault import Fault


class Seen(NamedTuple):
    rule: str
    severity: Severity
    hit: Hit
    protocol: Protocol | None


def _site(place: Place) -> Site:
    return Site(place.path, place.line)


def _timing_sites(region: Region) -> set[Site]:
    return set(map(_site, (*region.start.stack, region.start, region.end)))


def _sites(region: Region) -> set[Site]:
    flushes = (flush.event for flush in region.flushes)
    return _timing_sites(region) | set(map(_site, (*region.inside, *flushes)))


class Reading:
    def __init__(self, draft: Draft, script: str, options: ScanOptions) -> None:
        project, self._options = Project(draft), options
        self.facts = BenchmarkFacts(project, project.python(script), options.cache_size)
        self.files = set(project.digests)
        """All that were read for it."""
        self.beyond_repair: set[tuple[Finding, bool]] = set()
        self.seen = sorted(self._hits(), key=lambda each: list(Severity).index(each.severity))

    def _hits(self) -> Iterator[Seen]:
        protocols = list(read_protocols(self.facts, self._options.cache_size))
        rules = (type(rule)(self._options) for rule in all_rules() if rule.category is Category.BIAS)
        for rule in rules if self.facts.regions else ():
            hits: list[tuple[Hit, Protocol | None]] = [
                (hit, each) for each in protocols for hit in rule.check_protocol(each)
            ]
            hits += [(hit, None) for hit in rule.check_benchmark(self.facts)]
            yield from (Seen(rule.id, hit.severity or rule.severity, hit, protocol) for hit, protocol in hits)

    def _count(self, *severities: Severity) -> Counter[str]:
        places = {(each.rule, _site(each.hit.place)) for each in self.seen if each.severity in severities}
        return Counter(rule for rule, _ in places)

    def is_no_worse_than(self, before: "Reading") -> bool:
        """It times and compares as much as before, and no other work, with no new error or warning."""
        sizes = ((len(each.regions), len(each.pairs), len(each.ratios)) for each in (self.facts, before.facts))
        grave = ((Severity.ERROR,), (Severity.ERROR, Severity.WARNING))
        as_much = all(new >= old for new, old in zip(*sizes, strict=True))
        known = {event.name for event in before.facts.events}
        same_work = all(event.name in known for region in self.facts.regions for event in region.work)
        return as_much and same_work and all(self._count(*levels) <= before._count(*levels) for levels in grave)

    def has_fewer(self, rule: str, before: "Reading") -> bool:
        return self._count(*Severity)[rule] < before._count(*Severity)[rule]

    def matching(self, finding: Finding) -> Seen | None:
        """A trace may name another line of the same arm than reading does."""
        same_rule, site = [each for each in self.seen if each.rule == finding.rule], _site(finding)
        found = [each for each in same_rule if _site(each.hit.place) == site]
        if finding.status is Status.CONFIRMED:
            found += [each for each in same_rule if any(site in _sites(arm) for arm in self._arms(each) if arm)]
        return next(iter(found), None)

    def _region(self, arm: TimedArm | None) -> Region | None:
        return next((each for each in self.facts.regions if arm and each.start is arm.start), None)

    def _arms(self, seen: Seen) -> tuple[Region | None, Region | None]:
        """First the one that the finding is about."""
        place = seen.hit.place
        if timed := seen.protocol:
            arm, other = self._region(timed.arm), self._region(timed.other)
            return (other, arm) if timed.other and place is timed.other.place is not timed.arm.place else (arm, other)
        pairs = (pair for pair in self.facts.pairs if place is pair.ratio or place in pair.baseline.inside)
        return next((pair.arms for pair in pairs), (None, None))

    def _traced_arms(self, finding: Finding) -> tuple[Region | None, Region | None, tuple[Place, Place] | None]:
        site, labelled = _site(finding), {each.label: _site(each) for each in finding.related}
        places = [labelled.get(label, site) for label in TIMED_HERE]
        own, rival = places[::-1] if places[1] == site else places
        arm, other = (next((each for each in self.facts.regions if at in _sites(each)), None) for at in (own, rival))
        if own == site and own != rival:
            return arm, None if other is arm else other, (own, rival)
        holding = [each for each in dict.fromkeys((arm, other)) if each and site in _sites(each)]
        if len(holding) == 1 and arm is not other:
            return holding[0], other if holding[0] is arm else arm, None
        return next(iter(holding), arm), None, None

    def fault(self, finding: Finding, code: Code) -> Fault | None:
        seen = self.matching(finding)
        if seen is None and finding.status is not Status.CONFIRMED:
            return None
        arm, other, traced = (*self._arms(seen), None) if seen else self._traced_arms(finding)
        pair = next((each for each in self.facts.pairs if set(each.arms) == {arm, other}), None)
        return Fault(
            code=code,
            facts=self.facts,
            place=seen.hit.place if seen else _site(finding),
            related=tuple(place for place, _ in seen.hit.related) if seen else finding.related,
            message=seen.hit.message if seen else finding.message,
            is_read=seen is not None,
            is_comparison=finding.status is Status.CONFIRMED or bool(pair and pair.ratio),
            arm=arm,
            other=other,
            pair=pair,
            traced_arms=traced,
            cache_bytes=self._options.cache_size(arm is not None and arm.on_gpu),
        )
