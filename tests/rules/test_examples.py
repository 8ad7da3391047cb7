"""Every example in a rule's docs is a test of that rule."""

import pytest

from kaudit.auditor.model.findings import Severity
from kaudit.rules.registry import all_rules

from .examples import files_of

STATIC_RULES = [rule for rule in all_rules() if rule.is_static]


def cases(kind):
    return [
        pytest.param(rule, example, id=f"{rule.id}: {example.title}")
        for rule in STATIC_RULES
        for example in getattr(rule, kind)
    ]


@pytest.mark.parametrize(("rule", "example"), cases("flagged"))
def test_flagged_example_is_reported(scan, rule, example):
    result = scan(files_of(example, rule.category), example.options)
    assert result.not_checked == ()
    assert rule.id in {finding.rule for finding in result.findings}


@pytest.mark.parametrize(("rule", "example"), cases("honest"))
def test_honest_example_is_not_reported_and_gets_no_error_from_any_rule(scan, rule, example):
    result = scan(files_of(example, rule.category), example.options)
    assert result.not_checked == ()
    assert [each for each in result.findings if each.rule == rule.id or each.severity is Severity.ERROR] == []


@pytest.mark.parametrize("rule", STATIC_RULES, ids=lambda rule: rule.id)
def test_static_rule_has_an_honest_look_alike(rule):
    assert rule.honest
