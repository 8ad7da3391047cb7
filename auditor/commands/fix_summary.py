"""What `kaudit fix` says: each fix, how it was verified, and what is left."""

from collections.abc import Iterator

from kaudit.auditor.model import Category, Finding, Interval, Result, Script, Severity
from kaudit.auditor.pipeline.fixing import Fixing
from kaudit.auditor.repair.patches import fixable
from kaudit.reports import figures

_MOST_LISTED = 10
_OF_KERNELS = (Category.HACK, Category.INCORRECT)


def _named(finding: Finding) -> str:
    return f"{finding.severity}[{finding.rule}] {finding.path}:{finding.line}"


def repairs(done: Fixing, verb: str) -> Iterator[str]:
    for each in done.repairs:
        yield f"{verb} {_named(each.finding)}{'' if each.safe else '  (unsafe)'}"
        yield f"  {each.description}."
    for each, reason in done.dropped:
        yield f"dropped the fix of {_named(each.finding)}"
        yield f"  {each.description}. {reason}"


def verification(done: Fixing) -> Iterator[str]:
    if done.after is None:
        yield from ["Verified by reading only: no script was run, so no claim was measured."] * bool(done.repairs)
        return
    ran = {script.path for script in done.after.scripts}
    for path in sorted(done.files.keys() - ran):
        yield f"{path}: verified by reading; it was not run as a script."
    for script in done.after.scripts:
        if script.path in done.files or not done.files.keys() <= ran:
            yield from _rerun(script, done.before, done.after)


def _rerun(script: Script, before: Result, after: Result) -> Iterator[str]:
    if script.outcome != "finished":
        yield f"{script.path}: verified by reading only, since it did not run to its end. {script.detail}"
    elif script.modelled_gpu:
        yield f"{script.path}: traced again on a modelled {script.modelled_gpu}, which gives no claim and no speedup."
    elif not script.pairs:
        yield f"{script.path}: ran again, and times no pair of arms, so it has no claim."
    if script.modelled_gpu:
        return
    # By position, since a fix may change what the arms are called.
    earlier = (each for each in before.scripts if each.command == script.command)
    old = dict(enumerate(pair.claimed for each in earlier for pair in each.pairs))
    validated = {each.name: each.speedup for each in after.comparisons}
    for position, pair in enumerate(script.pairs):
        speedup = validated.get(pair.comparison or "")
        yield f"{script.path}: {pair.candidate} vs {pair.baseline}"
        claims = f"claim was {_claim(old.get(position))}   is now {_claim(pair.claimed)}"
        yield f"  {claims}   validated {figures.interval(speedup) if speedup else 'none'}"


def _claim(claimed: Interval | None) -> str:
    return figures.ratio(claimed.estimate) if claimed else "not measured"


def rest(done: Fixing) -> Iterator[str]:
    standing = [each for each in done.remaining if each.stands]
    grave = (each for each in standing if each.severity is not Severity.NOTE)
    left = [each for each in grave if each.fails or each.category is Category.BIAS]
    for each in left[:_MOST_LISTED]:
        yield f"remains {_named(each)}" + "  (a kernel is never edited)" * (each.category in _OF_KERNELS)
    for gap in [gap for gap in done.before.not_checked if gap.path][:_MOST_LISTED]:
        yield f"Not checked: {gap.check}. {gap.reason}"
    made = f"{len(done.repairs):,} fix{'es' * (len(done.repairs) > 1)} in {figures.count(len(done.files), 'file')}"
    ignored = sum(each.suppression is not None for each in done.remaining)
    counts = f"{figures.count(len(left), 'finding')} left" + f", {ignored:,} ignored" * bool(ignored)
    yield f"{made if done.repairs else 'No fix was made'}; {counts}."
    if done.needing_unsafe:
        yield f"--unsafe-fixes would repair {done.needing_unsafe:,} more."
    on_request = set(fixable(standing, {each.rule for each in standing})) - set(fixable(standing, done.selected))
    if rules := sorted({each.rule for each in on_request}):
        yield f"A note is fixed only on request: --select {','.join(rules)} --unsafe-fixes"
