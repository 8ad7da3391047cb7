"""`--select` and `--ignore`, and the keys of the same names: which rules count toward the verdict."""

from collections.abc import Iterable, Sequence

from kaudit.auditor.config.loading import LoadedConfig
from kaudit.auditor.errors import UsageError
from kaudit.auditor.model import Category, Finding, Suppression
from kaudit.auditor.options import Options
from kaudit.rules.registry import find_rule


def check_selection(config: LoadedConfig, options: Options) -> None:
    for key in ("select", "ignore"):
        if problem := _unknown(getattr(options, key)):
            raise UsageError(f"--{key}: {problem}")
        if problem := _unknown(getattr(config.settings, key)):
            raise config.error(key, f"`{key}`: {problem}")


def _unknown(names: Iterable[str]) -> str | None:
    try:
        for name in (name for name in names if name not in list(Category)):
            find_rule(name)
    except UsageError as error:
        return str(error)
    return None


def leaving_out(finding: Finding, options: Options, config: LoadedConfig | None, path: str) -> Suppression | None:
    """`config` is a trusted one, at `path`. `--select` replaces both its keys, and `--ignore` adds to them."""
    if key := _deciding_key(finding, options.select, options.ignore):
        return Suppression(kind="flag", reason=_reason(key, f"--{key}"), path=f"--{key}")
    if (
        config
        and not options.select
        and (key := _deciding_key(finding, config.settings.select, config.settings.ignore))
    ):
        return Suppression(kind="config", reason=_reason(key, key), path=path, line=config.line_of(key))
    return None


def _deciding_key(finding: Finding, select: Sequence[str], ignore: Sequence[str]) -> str | None:
    """A rule's id outweighs its category, and between equals `ignore` wins."""
    for name in (finding.rule, finding.category):
        if name in ignore:
            return "ignore"
        if name in select:
            return None
    return "select" if select else None


def _reason(key: str, spelling: str) -> str:
    return f"`{spelling}` {'leaves out' if key == 'select' else 'names'} this rule."
