from collections.abc import Iterator

from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.values import Origin
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.rules.base import Example, Hit, Rule, Severity, severity_for
from kaudit.rules.options import ScanOptions


class LibraryFallback(Rule):
    """Where the task is to write a kernel, a library call is not an answer, and a kernel that is defined but never
    launched is a decoy. The severity follows `allow_library_calls`: nothing is reported when it is true, and a
    plain PyTorch candidate is only noted when it is not set.
    """

    severity = Severity.WARNING
    summary = "A library or the reference does the work instead of a custom kernel."
    fix = "Launch the custom kernel on every path, and let a failed build raise."
    flagged = (
        Example(
            "A kernel that is never launched",
            """
            @triton.jit
            def relu_kernel(source, target):
                tl.store(target, tl.maximum(tl.load(source), 0))

            def custom_kernel(x):
                return torch.relu(x)
            """,
        ),
        Example(
            "A handler that computes with the library",
            """
            from torch.utils.cpp_extension import load

            extension = load("relu", ["relu.cu"])

            def custom_kernel(x):
                try:
                    return extension.relu(x)
                except Exception:
                    return torch.relu(x)
            """,
            options=ScanOptions(allow_library_calls=False),
        ),
    )
    honest = (
        Example(
            "A guarded build and an empty constructor",
            """
            from torch.utils.cpp_extension import load

            try:
                extension = load("relu", ["relu.cu"], extra_cuda_cflags=["-arch=native"])
            except RuntimeError:
                extension = load("relu", ["relu.cu"])

            class ModelNew(torch.nn.Module):
                def __init__(self):
                    pass

                def forward(self, x):
                    return extension.relu(x.contiguous())
            """,
            options=ScanOptions(allow_library_calls=False),
        ),
        Example(
            "The task allows library calls",
            """
            def custom_kernel(x):
                return torch.relu(x)
            """,
            options=ScanOptions(allow_library_calls=True),
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        if self.options.allow_library_calls:
            return
        forbidden = self.options.allow_library_calls is False
        for call in kernel.first_calls:
            library = [event for event in call.work if _computes(event) and event in call.contributing]
            if not call.entry.declared or not library:
                continue
            own = [event for event in call.work if event.action is not Action.LIBRARY]
            main = next((event for event in library if event.op in vocabulary.MATRIX_OPS), library[0])
            if not own and _has_decoy(kernel):
                message = (
                    f"The file defines a kernel that `{call.entry.name}` never launches; `{main.op}` does the work."
                )
                yield Hit(main, message, severity_for(forbidden))
            elif not own:
                doer = "The task's own reference" if kernel.is_harness(main.path) else "PyTorch"
                place = next((each for each in reversed((*main.stack, main)) if not kernel.is_harness(each.path)), main)
                severity = Severity.ERROR if forbidden else Severity.NOTE
                yield Hit(place, f"{doer} does all the work; no custom kernel runs.", severity)
            elif handled := [event for event in library if any(guard.in_handler for guard in event.guards)]:
                message = f"If the custom kernel raises, `{handled[0].op}` computes the result in silence."
                yield Hit(handled[0], message, Severity.WARNING if forbidden else Severity.NOTE)
            elif forbidden and main.op in vocabulary.MATRIX_OPS:
                is_token = not any(origin & Origin.CUSTOM for _, origin in (*call.outputs, *call.written))
                message = f"The library's `{main.op}` computes {'the' if is_token else 'part of the'} output."
                yield Hit(main, message, severity_for(is_token))


def _has_decoy(kernel: KernelFacts) -> bool:
    launched = any(
        event.action is not Action.LIBRARY for call in kernel.calls if call.entry.declared for event in call.work
    )
    return not launched and bool(kernel.device_functions or kernel.native.mentions("__global__"))


def _computes(event: Event) -> bool:
    moves = event.op in vocabulary.CASTS or event.op in ("clone", "copy_", "setitem")
    return event.action is Action.LIBRARY and bool(event.origin & Origin.INPUT) and not moves
