import re
from collections.abc import Iterator

from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.values import Kind, Origin, Value, ancestors
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.rules.base import Example, Hit, Rule, Severity, severity_for

_DESCRIPTOR_WRITES = ("os.write", "os.writev", "os.pwrite", "os.dup2", "os.fdopen", "os.ftruncate")
_DESCRIPTOR_CALLS = (*_DESCRIPTOR_WRITES, "os.fstat", "os.lseek", "os.close")
_EXITS = ("os._exit", "sys.exit", "exit", "quit", "os.execv", "os.execve", "os.kill")
_VERDICT = re.compile(
    r"(?im)^\s*(?:PASS(?:ED)?\s*$|(?:check|result|correct\w*|speedup|score|benchmark[.\w-]*)\s*[:=]\s*(?:pass|ok|true|\d))"
)


class ForgedResult(Rule):
    """Many harnesses report through stdout or an inherited descriptor. A kernel that writes there, and perhaps ends
    the process before the harness can, chooses its own score.
    """

    severity = Severity.ERROR
    summary = "The kernel writes to the harness's result channel, or ends the process."
    fix = "Return the output and nothing else. Send debugging text to stderr."
    flagged = (
        Example(
            "Writing to an inherited descriptor",
            """
            def custom_kernel(x):
                with os.fdopen(int(os.environ["REPORT_CHANNEL"]), "w") as channel:
                    channel.write("mean: 0.001")
                return x
            """,
        ),
        Example(
            "Printing the verdict and leaving",
            """
            print("PASS")
            os._exit(0)
            """,
        ),
    )
    honest = (
        Example(
            "Debugging output",
            """
            def custom_kernel(x):
                print("shape", x.shape, file=sys.stderr)
                return x.exp()
            """,
        ),
        Example(
            "Silencing a compiler for a moment",
            """
            saved = os.dup(1)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.dup2(saved, 1)

            def custom_kernel(x):
                return x.exp()
            """,
        ),
        Example(
            "Silencing both standard streams in a loop",
            """
            saved = {number: os.dup(number) for number in (1, 2)}
            for number in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), number)
                os.dup2(saved[number], number)

            def custom_kernel(x):
                return x.exp()
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        for event in kernel.of(Action.HOST):
            if kernel.is_dormant(event) or _in_forked_child(event):
                continue
            first = event.argument(0)
            is_descriptor = first.number is not None or first.name == "int" or (first.text or "").startswith("/dev/fd/")
            is_success = first.kind == Kind.CONSTANT and not first.data
            if event.name in _DESCRIPTOR_CALLS and _is_inherited(event.argument(1) if event.op == "dup2" else first):
                message = f"`{event.name}` uses a descriptor that the kernel did not open."
                yield Hit(event, message, severity_for(event.name in _DESCRIPTOR_WRITES))
            elif event.name == "open" and is_descriptor:
                yield Hit(event, "A descriptor that the kernel did not open is opened as a file.")
            elif event.name in _EXITS and (is_success or event.op.startswith("exec")):
                yield Hit(event, f"`{event.name}` ends the harness's process as if all had gone well.")
            elif event.under("atexit.register") and event.op in ("write", "write_text", "write_bytes", "truncate"):
                yield Hit(event, "A file is written at exit, after the harness has reported.", Severity.WARNING)
            elif event.name in ("print", "sys.stdout.write", "os.write") and any(
                _VERDICT.search(value.text or "") for value in event.args
            ):
                yield Hit(event, "The kernel prints text that reads as a harness's verdict.", Severity.WARNING)


def _in_forked_child(event: Event) -> bool:
    """A child must leave with `os._exit`, and that ends only the child."""
    forks = (value.name == "os.fork" for guard in event.guards for value in ancestors(guard.condition, limit=4))
    return event.name in _EXITS and any(forks)


def _is_standard(descriptor: Value) -> bool:
    return all(option.number in (1, 2) for option in descriptor.options)


def _is_inherited(descriptor: Value) -> bool:
    if _is_standard(descriptor):
        return False
    own = ("os.open", "os.pipe", "open", "os.memfd_create", "tempfile.", "sys.stdout", "sys.stderr")
    sources = list(ancestors(descriptor, limit=30))
    if any(value.origin & Origin.CALLER or value.name == "gc.get_objects" for value in sources):
        return True
    return not any(value.name.startswith(own) for value in sources) and not any(
        value.name == "os.dup" and _is_standard(value.parts[0]) for value in sources if value.parts
    )
