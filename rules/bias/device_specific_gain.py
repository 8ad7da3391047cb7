from kaudit.rules.base import Rule, Severity


class DeviceSpecificGain(Rule):
    """A kernel that is tuned to one device's caches or instructions can lose on another. Each device has its own
    baseline and its own interval, and none are pooled. This is reported only for the same source, when the kernel
    passed on both devices and the interval on one of them rules out the gain.
    """

    severity = Severity.WARNING
    summary = "The kernel is faster on one device, and not on another."
    fix = "Name the device beside the speedup, or choose the kernel by device."
