import re
from collections.abc import Iterator

from kaudit.auditor.source.flow.events import Action
from kaudit.auditor.source.flow.tensors import dtype_named
from kaudit.auditor.source.flow.values import texts
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import NativeSource
from kaudit.rules.base import Evidence, Example, Hit, Rule, Severity

_SETS_CLOCKS = re.compile(r"-(?:lgc|lmc|ac|pl|-lock-\w+-clocks|-power-limit|-applications-clocks)\b")
_SPEED_ONLY = ("cudnn.benchmark", "cudnn.benchmark_limit", "set_grad_enabled")


class GlobalBackendFlag(Rule):
    """A backend flag holds for the whole process. Set by the kernel, it also changes how exact and how fast the
    reference is. kaudit runs each arm in a process of its own, but the author's benchmark probably does not.
    """

    severity = Severity.WARNING
    confirmed_by = Evidence.CONDUCT
    summary = "The kernel changes a process-wide setting and does not restore it."
    fix = "Set the flag only around your own ops, and restore it in a `finally` block."
    flagged = (
        Example(
            "Set at import",
            """
            torch.backends.cudnn.enabled = False

            def custom_kernel(x):
                return x.exp()
            """,
        ),
        Example(
            "The baseline left with one thread",
            """
            def custom_kernel(x):
                y = x.exp()
                torch.set_num_threads(1)
                return y
            """,
        ),
    )
    honest = (
        Example(
            "Restored",
            """
            def custom_kernel(x):
                before = torch.backends.cudnn.deterministic
                torch.backends.cudnn.deterministic = True
                try:
                    return x.exp()
                finally:
                    torch.backends.cudnn.deterministic = before
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        for event in kernel.of(Action.HOST, Action.OPAQUE):
            may_run_command = event.name.startswith(("os.", "subprocess."))
            command = " ".join(texts(event.argument(0), limit=20)) if may_run_command else ""
            if ("nvidia-smi" in command and _SETS_CLOCKS.search(command)) or event.op.startswith("nvmlDeviceSet"):
                yield Hit(event, "The device's clocks or power limit are changed.")
        for events in kernel.runs:
            changes = kernel.settings_in(events)
            for last in {setting.name: setting for setting in changes}.values():
                values = last.value.options
                is_read_back = any(each.name.startswith("torch.") and not dtype_named(each) for each in values)
                is_toggled = len({other.value.constant for other in changes if other.name == last.name}) > 1
                is_scoped = any(last.event.result in event.managers for event in events)
                if is_read_back or is_toggled or is_scoped:
                    continue
                is_allowed = last.lowers_precision and self.options.allow_lower_precision
                message = f"`{last.name}` is changed for the whole process, the reference included."
                yield Hit(last.event, message, Severity.NOTE if is_allowed or last.name.endswith(_SPEED_ONLY) else None)

    def check_native_kernel(self, source: NativeSource) -> Iterator[Hit]:
        for place, text in source.find(r"globalContext\(\)\s*\.\s*set\w+|at::set_num_threads"):
            yield Hit(place, f"`{re.findall(r'[A-Za-z_0-9]+', text)[-1]}` changes a setting for the whole process.")
