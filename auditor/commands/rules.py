"""`kaudit rules` and `kaudit explain`."""

from typing import Annotated

from typer import Argument

from kaudit.auditor.commands.terminal import say, write
from kaudit.rules.registry import all_rules, find_rule


def rules() -> None:
    """List the rules."""
    width = max(len(rule.id) for rule in all_rules())
    for rule in all_rules():
        say(f"{rule.id:<{width}}  {rule.category:<9}  {rule.severity:<7}  {rule.summary}")


def explain(rule: Annotated[str, Argument(help="A rule's id, such as partial-cache-flush.")]) -> None:
    """Say what a rule finds, why it matters, and how to fix it."""
    write(find_rule(rule).explanation)
