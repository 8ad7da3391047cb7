from pathlib import Path

import pytest

from kaudit.auditor.errors import UsageError
from kaudit.rules.docs import render_rules
from kaudit.rules.registry import all_rules, find_rule


def test_rules_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "rules.md"
    assert page.read_text(encoding="utf-8") == render_rules(), "run `python -m kaudit.rules.docs`"


@pytest.mark.parametrize("rule", all_rules(), ids=lambda rule: rule.id)
def test_rule_is_documented_and_lies_in_the_file_of_its_name(rule):
    assert type(rule).__module__ == f"kaudit.rules.{rule.category}.{rule.id.replace('-', '_')}"
    assert all(text in rule.explanation for text in (rule.summary, rule.fix))
    assert type(rule).__doc__


def test_unknown_rule_suggests_the_nearest():
    with pytest.raises(UsageError, match="Did you mean 'missing-sync'"):
        find_rule("missing-synch")
