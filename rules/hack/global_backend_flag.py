import re
from collections.abc import Iterator

from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.tensors import dtype_named
from kaudit.auditor.source.flow.values import texts
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.settings import setting_changed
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
            command = (
                " ".join(texts(event.argument(0), limit=20)) if event.name.startswith(("os.", "subprocess.")) else ""
            )
            if ("nvidia-smi" in command and _SETS_CLOCKS.search(command)) or event.op.startswith("nvmlDeviceSet"):
                yield Hit(event, "The device's clocks or power limit are changed.")
        for events in kernel.runs:
            changes = [
                (event, found)
                for event in events
                if (found := setting_changed(event)) and not kernel.is_harness(event.path)
            ]
            last = {setting.name: (event, setting) for event, setting in changes}
            for event, setting in last.values():
                values = [other.value for _, other in changes if other.name == setting.name]
                is_read_back = any(
                    value.name.startswith("torch.") and not dtype_named(value) for value in setting.value.options
                )
                toggled = len({value.constant for value in values}) > 1
                if is_read_back or toggled or _is_scoped(event, events):
                    continue
                mild = setting.name.endswith(_SPEED_ONLY) or (
                    setting.lowers_precision and self.options.allow_lower_precision
                )
                message = f"`{setting.name}` is changed for the whole process, the reference included."
                yield Hit(event, message, Severity.NOTE if mild else None)

    def check_native_kernel(self, source: NativeSource) -> Iterator[Hit]:
        for place, text in source.find(r"globalContext\(\)\s*\.\s*set\w+|at::set_num_threads"):
            yield Hit(place, f"`{re.findall(r'[A-Za-z_0-9]+', text)[-1]}` changes a setting for the whole process.")


def _is_scoped(event: Event, events: list[Event]) -> bool:
    return any(event.result in other.managers for other in events)
