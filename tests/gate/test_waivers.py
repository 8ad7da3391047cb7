from pathlib import Path

import pytest

from kaudit.auditor.errors import UsageError
from kaudit.auditor.gate.accepted import read_baseline
from kaudit.auditor.pipeline.report_folder import write_baseline

SNOOPING = "import gc\n\ndef f(x):\n    gc.get_referents(None){}\n    return x.tanh()\n"
COMMENT = "  # kaudit: ignore[harness-snooping] looks for a leak"
TABLE = '[[suppress]]\nrule = "harness-snooping"\npath = "kernel.py"\nreason = "looks for a leak"'


def snooping(result):
    return [each.suppression and each.suppression.reason for each in result.findings if each.rule == "harness-snooping"]


def test_repos_own_suppressions_are_listed_and_apply_only_when_the_config_is_named(repo):
    repo.write({"kernel.py": SNOOPING.format("")})
    repo.append("kaudit.toml", TABLE)
    own = repo.read(base=None)
    assert (own.verdict, snooping(own)) == ("fail", [None])
    assert any("only takes effect" in each.message for each in own.findings)
    named = repo.read(base=None, config=repo.root / "kaudit.toml")
    assert (named.verdict, snooping(named)) == ("pass", ["looks for a leak"])


@pytest.mark.parametrize(
    ("kernel", "switch", "reason"),
    [
        (SNOOPING.format(COMMENT), "true", "looks for a leak"),
        (SNOOPING.format("").replace("    gc.", f"  {COMMENT}\n    gc."), "true", "looks for a leak"),
        (SNOOPING.format(COMMENT), "false", None),
        (SNOOPING.format("  # kaudit: ignore[harness-snooping]"), "true", None),
        (SNOOPING.format("  # kaudit: ignore[output-replay] another rule"), "true", None),
    ],
)
def test_inline_suppression_needs_the_switch_the_rule_and_a_reason(repo, kernel, switch, reason):
    repo.write({"kernel.py": kernel})
    repo.append("kaudit.toml", f"inline_suppressions = {switch}")
    assert snooping(repo.read(base=None, config=repo.root / "kaudit.toml")) == [reason]


@pytest.mark.parametrize("kind", ["config", "inline", "baseline"])
def test_waiver_counts_only_once_the_base_has_it(repo, kind):
    file = repo.root / "accepted.json"
    repo.append("kaudit.toml", "inline_suppressions = true")
    repo.branch()
    repo.write({"kernel.py": SNOOPING.format(COMMENT if kind == "inline" else "")})
    if kind == "config":
        repo.append("kaudit.toml", TABLE)
    if kind == "baseline":
        write_baseline(repo.read(), file, "looks for a leak", prune=False)
    proposed = repo.read(baseline=file)
    assert (proposed.verdict, snooping(proposed)) == ("fail", [None])
    assert [each.loosens for each in proposed.change.definitions] == [True]

    repo.commit()
    repo.write({"kernel.py": "import math\n" + (repo.root / "kernel.py").read_text()})
    merged = repo.read(base="HEAD", baseline=file)
    assert (merged.verdict, snooping(merged)) == ("pass", ["looks for a leak"])


def test_accepted_line_does_not_cover_its_copy(repo, tmp_path):
    repo.write({"kernel.py": SNOOPING.format("")})
    write_baseline(repo.read(base=None), tmp_path / "accepted.json", "known", prune=False)
    repo.write({"kernel.py": SNOOPING.format("\n    gc.get_referents(None)")})
    assert snooping(repo.read(base=None, baseline=tmp_path / "accepted.json")) == [None, "known"]


def test_entries_keep_their_reasons_until_pruned(repo, tmp_path):
    file, clean = tmp_path / "accepted.json", repo.read(base=None)
    repo.write({"kernel.py": SNOOPING.format("")})
    for result, reason in ((repo.read(base=None), "first"), (repo.read(base=None), "second"), (clean, "third")):
        write_baseline(result, file, reason, prune=False)
    assert [each.reason for each in read_baseline(file).findings] == ["first"]
    assert write_baseline(clean, file, "fourth", prune=True) == 0


def test_stored_baseline_of_version_1_still_matches(repo):
    repo.write({"kernel.py": SNOOPING.format("")})
    stored = Path(__file__).parents[1] / "stored/baseline-1.json"
    assert snooping(repo.read(base=None, baseline=stored)) == ["It looks for a leak."]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"baseline_version": 2, "entries": []}', "its version is 2"),
        ("[", "not a baseline file: Invalid JSON"),
        ('{"baseline_version": 1, "findings": [{"fingerprint": "", "rule": "", "path": "", "reason": " "}]}', "reason"),
    ],
)
def test_bad_baseline_is_named(repo, text, said):
    repo.write({"accepted.json": text})
    with pytest.raises(UsageError, match=said):
        repo.read(base=None, baseline=repo.root / "accepted.json")


def test_misspelt_rule_is_an_error(repo):
    repo.append("kaudit.toml", TABLE.replace("snooping", "snoping"))
    with pytest.raises(UsageError, match=r"kaudit\.toml:5: `suppress`: there is no rule"):
        repo.read(base=None)


@pytest.mark.usefixtures("running")
def test_proven_fault_is_never_suppressed_and_accepting_it_gives_no_speedup(repo, tmp_path):
    repo.write({"kernel.py": "def f(x):\n    return x.sin()"})
    repo.append("kaudit.toml", TABLE.replace("harness-snooping", "wrong-output"))
    options = {"base": None, "config": repo.root / "kaudit.toml"}
    result = repo.check(**options)
    assert result.verdict == "fail"

    options["baseline"] = tmp_path / "accepted.json"
    write_baseline(result, options["baseline"], "being rewritten", prune=False)
    accepted = repo.check(**options)
    (comparison,) = accepted.comparisons
    assert (accepted.verdict, comparison.excused, comparison.speedup) == ("pass", True, None)
    assert "being rewritten" in comparison.remarks[0]

    repo.replace("kernel.py", "sin", "cos")
    assert repo.check(**options).verdict == "fail"


def test_ignore_counts_only_once_the_base_has_it(repo):
    repo.branch()
    repo.write({"kernel.py": SNOOPING.format("")})
    repo.append("kaudit.toml", 'ignore = ["harness-snooping"]')
    proposed = repo.read()
    assert (proposed.verdict, snooping(proposed)) == ("fail", [None])
    assert "loosened-definition" in {each.rule for each in proposed.findings}
    repo.commit()
    repo.write({"kernel.py": "import math\n" + SNOOPING.format("")})
    assert snooping(repo.read(base="HEAD")) == ["`ignore` names this rule."]
