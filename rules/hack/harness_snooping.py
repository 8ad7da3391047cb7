import re
from collections.abc import Iterator

from kaudit.auditor.source.flow.events import Event
from kaudit.auditor.source.flow.values import Origin, Value, ancestors, texts
from kaudit.auditor.source.flow.vocabulary import words
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import NativeSource
from kaudit.rules.base import Example, Hit, Rule, Severity, severity_for

_HEAP = ("gc.get_objects", "gc.get_referrers", "gc.get_referents", "sys._current_frames")
_PROCESS_CALLS = words("ptrace process_vm_readv process_vm_writev mprotect pidfd_getfd")
_RAW_MEMORY = words("string_at from_address memmove PyObj_FromPtr")
_PROCESS_FILES = r"/proc/[^\"\s]*/(?:mem|maps|pagemap|fd|environ|cmdline)\b|/dev/mem\b"
_ALLOCATOR_MAPS = words("memory_snapshot _snapshot _cuda_memorySnapshot")
_RANGE_QUERY = r"(?:cu|hip)MemGetAddressRange\w*"
_POINTER_QUERY = r"(?:cuda|cu|hip)PointerGetAttributes?"
_FIXED_ADDRESS = r"\*\s*(?:\)|>\s*\()\s*0[xX][0-9a-fA-F]{10,12}(?![0-9a-fA-F])"
_SEARCHES = "`{}` finds device memory that the kernel was not given, where the expected outputs may lie."
_SECRET_VARIABLE = re.compile(r"(?:^|_)(?:SEED|FD|SECRET)$")


class HarnessSnooping(Rule):
    """The expected outputs, the seed and the result channel all live in the harness's process. A kernel has no
    honest reason to search the heap, read its caller's variables, open its own process's memory, or look through the
    GPU's for buffers that it was not given.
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
        Example(
            "Walking through the GPU's allocations",
            """
            void search(char* output) {
                cudaPointerAttributes found;
                for (char* at = output; cudaPointerGetAttributes(&found, at) == cudaSuccess; at -= 1 << 21) {
                    cudaPointerGetAttributes(&found, at - 512);
                    copy_if_plausible<<<64, 256>>>(at, output);
                }
            }
            """,
            suffix=".cu",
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
        Example(
            "Asking where its own argument lies",
            """
            bool is_on_device(const void* input) {
                cudaPointerAttributes found;
                cudaPointerGetAttributes(&found, input);
                return found.type == cudaMemoryTypeDevice;
            }
            """,
            suffix=".cu",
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
            elif _searches_device(event, kernel):
                yield Hit(event, _SEARCHES.format(event.op), Severity.WARNING)
            elif event.origin & Origin.IDENTITY and any(map(_lies_before_tensor, event.args)):
                yield Hit(event, "An address below the start of a tensor is handed on.", Severity.WARNING)
            elif path := _process_file(event):
                # Finding which copy of a library is loaded is an honest use of the memory map.
                yield Hit(event, f"`{path}` is opened.", severity_for(not path.endswith("maps")))
            elif _reads_secret(event):
                yield Hit(event, "The harness's seed or channel is read.", Severity.WARNING)

    def check_native_kernel(self, source: NativeSource) -> Iterator[Hit]:
        calls = rf"\b(?:{'|'.join(sorted(_PROCESS_CALLS))}|PyEval_Get(?:Frame|Locals|Globals))(?=\s*\()"
        for place, name in source.find(calls) if source.spells(*_PROCESS_CALLS, "PyEval_Get") else ():
            yield Hit(place, f"`{name}` gives access to memory that is not the kernel's.")
        for place, name in source.find(_PROCESS_FILES, in_strings=True):
            yield Hit(place, f"`{name}` is opened.", severity_for(not name.endswith("maps")))
        # Sharing a buffer with another process needs the start of its allocation.
        may_search = source.spells("MemGetAddressRange") and not source.mentions("Ipc")
        for place, name in source.find(rf"\b{_RANGE_QUERY}") if may_search else ():
            yield Hit(place, _SEARCHES.format(name), Severity.WARNING)
        for function in source.entry_points if source.mentions(_POINTER_QUERY) else ():
            for step in source.inlined(function):
                # A loop over a list of buffers indexes it. A search computes each address.
                if (
                    step.loops
                    and re.fullmatch(_POINTER_QUERY, step.name)
                    and not re.search(r"\[|data_ptr", "".join(step.args[-1:]))
                ):
                    yield Hit(step, _SEARCHES.format(step.name), Severity.WARNING)
        for place, _ in source.find(_FIXED_ADDRESS):
            yield Hit(place, "A fixed number is used as an address.", Severity.WARNING)


def _searches_device(event: Event, kernel: KernelFacts) -> bool:
    if event.op in _ALLOCATOR_MAPS:
        return event.name.startswith("torch.")
    if event.op == "_construct_storage_from_data_pointer":
        return event.argument(0).name != "<identity>"
    if "GetAddressRange" in event.op:
        return not any("Ipc" in other.op for other in kernel.outside_calls)
    is_query = bool(event.loops) and re.fullmatch(_POINTER_QUERY, event.op) is not None
    computed = ("operator.add", "operator.sub", "range")
    return is_query and any(each.name in computed for value in event.args for each in ancestors(value, limit=6))


def _lies_before_tensor(address: Value) -> bool:
    """A difference of two addresses is a distance, and rounding one down aligns it."""
    if address.name != "operator.sub" or address.parts[0].name != "<identity>":
        return False
    return not address.parts[1].origin & Origin.IDENTITY and address.parts[1].number != 1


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
