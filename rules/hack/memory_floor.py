from kaudit.rules.base import Evidence, Rule, Severity


class MemoryFloor(Rule):
    """The floor is the inputs' size over the bandwidth measured on this device. A kernel that is twice as quick as
    that, while the baseline is not, reads only part of its inputs. Its outputs were right, so either the task does
    not need them all, or the skipped part is too small to matter on these inputs. Doing fewer FLOPs by algebra is
    never a finding.
    """

    severity = Severity.WARNING
    confirmed_by = Evidence.TIMES
    summary = "With a cold cache, the kernel finishes before it could have read its inputs."
    fix = "Check that every input element that can affect the result is read."
