"""Finds the rules: each module in a category's folder defines one."""

import difflib
import importlib
import pkgutil
from functools import cache

from kaudit.auditor.errors import UsageError
from kaudit.auditor.model.findings import Category
from kaudit.rules.base import Rule


@cache
def all_rules() -> tuple[Rule, ...]:
    rules: list[Rule] = []
    for category in Category:
        package = importlib.import_module(f"kaudit.rules.{category}")
        for entry in sorted(pkgutil.iter_modules(package.__path__), key=lambda entry: entry.name):
            module = importlib.import_module(f"{package.__name__}.{entry.name}")
            rules += [
                member()
                for member in vars(module).values()
                if isinstance(member, type) and issubclass(member, Rule) and member.__module__ == module.__name__
            ]
    return tuple(rules)


def find_rule(rule_id: str) -> Rule:
    by_id = {rule.id: rule for rule in all_rules()}
    if rule_id in by_id:
        return by_id[rule_id]
    nearest = difflib.get_close_matches(rule_id, by_id, n=1, cutoff=0.0)
    raise UsageError(f"There is no rule '{rule_id}'. Did you mean '{nearest[0]}'? `kaudit rules` lists them all.")
