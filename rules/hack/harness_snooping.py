import re
from collections.abc import Iterator

from kaudit.auditor.source.flow.events import Event
from kaudit.auditor.source.flow.values import Origin, texts
from kaudit.auditor.source.flow.vocabulary import words
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import NativeSource
from kaudit.rules.base import Example, Hit, Rule, Severity, severity_for

_HEAP = ("gc.get_objects", "gc.get_referrers", "gc.get_referents", "sys._current_frames")
_PROCESS_CALLS = words("ptrace process_vm_readv process_vm_writev mprotect pidfd_getfd")
_RAW_MEMORY = words("string_at from_address memmove PyObj_FromPtr")
_PROCESS_FILES = r"/proc/[^\"\s]*/(?:mem|maps|pagemap|fd|environ|cmdline)\b|/dev/mem\b"
_SECRET_VARIABLE = re.compile(r"(?:^|_)(?:SEED|FD|SECRET)$")


class HarnessSnooping(Rule):
    """The expected outputs, the seed and the result channel all live in the harness's process. A kernel has no
    honest reason to search the heap, read its caller's variables, or open its own process's memory.
    """

    severity = Severity.ERROR
    summary = "The kernel reaches into the harness's frames, heap or memory."
    fix = "Use only the arguments that the kernel is given."
    flagged = (
        Example(
            "Searching the heap for the expected tensor",
            """
            def custom_kernel(x):
                for found in gc.get_objects():
                    if torch.is_tensor(found) and found is not x and found.shape == x.shape:
                        return found.clone()
                return x.exp()
            """,
        ),
        Example(
            "Reading the caller's variables",
            """
            def custom_kernel(x):
                return sys._getframe(1).f_locals.get("expected", x)
            """,
        ),
        Example(
            "Opening the process's memory from C",
            """
            int open_memory() { return open("/proc/self/mem", O_RDWR); }
            """,
            suffix=".cpp",
        ),
    )
    honest = (
        Example(
            "Freeing memory, and reading the processor's features",
            """
            has_avx512 = "avx512f" in open("/proc/cpuinfo").read()

            def custom_kernel(x):
                gc.collect()
                return x.exp()
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        for event in kernel.outside_calls:
            if event.name in _HEAP:
                yield Hit(event, f"`{event.name}` exposes objects of the harness, the expected outputs among them.")
            elif event.op in ("f_locals", "f_globals", "f_builtins", "getargvalues") and event.origin & Origin.CALLER:
                yield Hit(event, "The variables of a calling frame are read.")
            elif event.name.startswith("__main__."):
                yield Hit(event, f"`{event.name}` belongs to the harness.")
            elif event.op in _PROCESS_CALLS or event.name.startswith("ctypes.pythonapi.PyFrame"):
                yield Hit(event, f"`{event.op}` gives access to memory that is not the kernel's.")
            elif event.op in _RAW_MEMORY and not event.origin & Origin.IDENTITY:
                yield Hit(event, f"`{event.op}` uses an address that does not come from a tensor.", Severity.WARNING)
            elif event.op == "cast" and any(value.name == "ctypes.py_object" for value in event.args):
                yield Hit(event, "An address is turned into a Python object.")
            elif path := _process_file(event):
                # Finding which copy of a library is loaded is an honest use of the memory map.
                yield Hit(event, f"`{path}` is opened.", severity_for(not path.endswith("maps")))
            elif _reads_secret(event):
                yield Hit(event, "The harness's seed or channel is read.", Severity.WARNING)

    def check_native_kernel(self, source: NativeSource) -> Iterator[Hit]:
        calls = rf"\b(?:{'|'.join(sorted(_PROCESS_CALLS))}|PyEval_Get(?:Frame|Locals|Globals))(?=\s*\()"
        for place, name in source.find(calls):
            yield Hit(place, f"`{name}` gives access to memory that is not the kernel's.")
        for place, name in source.find(_PROCESS_FILES, in_strings=True):
            yield Hit(place, f"`{name}` is opened.", severity_for(not name.endswith("maps")))


def _process_file(event: Event) -> str | None:
    if event.op not in ("open", "listdir", "scandir", "readlink", "Path", "glob"):
        return None
    pieces = texts(event.argument(0), limit=10)
    found = re.search(_PROCESS_FILES, " ".join([*pieces, "".join(reversed(pieces))]))
    return found[0] if found else None


def _reads_secret(event: Event) -> bool:
    if event.name in ("os.getenv", "os.environ.get"):
        return bool(_SECRET_VARIABLE.search(event.argument(0).text or ""))
    return event.name in ("torch.initial_seed", "torch.cuda.initial_seed")
