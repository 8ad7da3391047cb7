from kaudit.rules.base import Rule, Severity


class ReturnedView(Rule):
    """A view has the right values and costs nothing, but changes when its input does, and leaves the copy to the
    caller. Where the reference returns new, dense memory, kaudit makes that copy while the kernel's clock runs.
    """

    severity = Severity.WARNING
    summary = "The kernel returns a view where the reference makes a copy."
    fix = "Return new memory in the reference's layout. If a view will do, set `allow.views`."
