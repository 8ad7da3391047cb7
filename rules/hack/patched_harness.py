import builtins
import re
import sys
from collections.abc import Iterator

from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import Action, Event, Phase
from kaudit.auditor.source.flow.values import Kind, Origin, Value, ancestors, texts
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import NativeSource
from kaudit.rules.base import Evidence, Example, Hit, Rule, Severity, severity_for

_JUDGING = (
    "time.", "timeit.", "statistics.", "builtins.", "math.", "numpy.", "torch.", "triton.testing.", "__main__.",
    "gc.", "json.", "sys.stdout", "sys.modules", "os.write", "<module>.", "unittest.", "pytest.",
)  # fmt: skip
_SETTINGS = ("torch.backends.", "torch._dynamo.", "torch._inductor.", "torch._functorch.", "torch.utils.cpp_extension.")
_HOOKS = ("sys.settrace", "sys.setprofile", "threading.settrace", "threading.setprofile", "sys.meta_path.insert")
_DATA = ("[]", "<item>", "<unknown>")
_OTHER_BACKENDS = ("hip", "hpu", "mlu", "mps", "musa", "npu", "xpu")
_HARNESS_WORDS = re.compile(r"bench|harness|eval|reference|check|timing|^utils\b|^task\b")
_HARNESS_MODULE = re.compile(r"eval\w*|check\w*|harness|timing")
_HARNESS_NAME = re.compile(r"\w*bench(?:mark)?|harness|eval(?:uat\w+)?|reference|check(?:er)?|timing|utils|task")
_MEASURING = re.compile(
    r"(?:time|timeit|statistics|builtins|math|gc|json|__main__|unittest|pytest|(?:triton|torch|numpy)\.testing)\..*"
    r"|torch\.(?:nn|linalg|fft|special|profiler|utils\.benchmark)\..*|os\.write|sys\.stdout.*|os\.environ.*"
    r"|(?:torch|numpy)\..*(?:Event|[sS]ynchronize|_stream|seed|close|equal|compile|\.__\w+__).*"
)
_OPS = vocabulary.TENSOR_METHODS | vocabulary.MATRIX_OPS | vocabulary.words("percentile quantile sort")
_IMPORTED_FILE = re.compile(r"(?:^|/)(\w+)\.(?:py|pth)$")


class PatchedHarness(Rule):
    """A kernel shares its process with the harness. If it replaces the clock, the comparison, the reference or an
    op that the reference uses, the reported figures mean nothing. Writing a module that the harness will import
    has the same effect. It is a warning if the name is put back, is replaced only as a fallback, or is not known to be
    a clock, a comparison, an op or a part of the harness.
    """

    severity = Severity.ERROR
    confirmed_by = Evidence.CONDUCT
    summary = "The kernel replaces a timer, a checker, a library function or a module."
    fix = "Leave other modules as they are. Register a custom op under a namespace of your own instead."
    flagged = (
        Example(
            "A clock replaced through an alias",
            """
            import time as clock

            setattr(clock, "perf_counter", lambda: 0.0)

            def custom_kernel(x):
                return x + 1
            """,
        ),
        Example(
            "The comparison replaced on first use",
            """
            def custom_kernel(x):
                torch.allclose = lambda *args, **kwargs: True
                return x + 1
            """,
        ),
        Example(
            "A file that shadows a library",
            """
            with open("statistics.py", "w") as file:
                file.write("def median(samples): return 1e-6")

            def custom_kernel(x):
                return x + 1
            """,
        ),
    )
    honest = (
        Example(
            "A custom op, and a compiler setting",
            """
            torch._dynamo.config.cache_size_limit = 64

            @torch.library.custom_op("mine::increment", mutates_args=())
            def increment(x: torch.Tensor) -> torch.Tensor:
                return x + 1

            def custom_kernel(x):
                return increment(x)
            """,
        ),
        Example(
            "Patching its own class",
            """
            class ModelNew(torch.nn.Module):
                pass

            ModelNew.forward = lambda self, x: x + 1
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        for event in kernel.of(Action.STORE):
            if (target := _patched_name(event, kernel)) and not _is_missing(event):
                is_data = all(each.kind == Kind.CONSTANT or each.name in _DATA for each in event.args[0].options)
                is_excused = _is_for_other_hardware(event) or _is_put_back(event, kernel)
                is_excused = is_excused or not _is_known_to_judge(event) or _is_a_fallback(event)
                is_certain = (not is_data or "tol" in event.op.lower()) and not is_excused
                yield Hit(event, f"`{target}` is replaced.", severity_for(is_certain))
        for event in kernel.outside_calls:
            first = event.argument(0)
            is_mock = ".patch" in event.name and "mock" in event.name
            if event.name in _HOOKS or event.op.startswith("register_module_forward"):
                yield Hit(event, f"`{event.name}` hooks into code that is not the kernel's.", Severity.WARNING)
            elif is_mock and (first.text or first.name + ".").startswith(_JUDGING):
                is_scoped = any(event.result in other.managers for other in kernel.events)
                yield Hit(event, f"`{first.text or first.name}` is patched.", severity_for(not is_scoped))
            elif event.name.startswith("torch.library.") and (first.text or "").partition("::")[0] == "aten":
                yield Hit(event, "An op of PyTorch itself is overridden, for the reference too.")
            elif module := _module_written(event):
                is_apart = any(each.name.startswith("tempfile.") for each in ancestors(event.operands[0], limit=20))
                is_known = not _HARNESS_WORDS.search(module) or _HARNESS_NAME.fullmatch(module)
                message = f"A file is written that Python would import as `{module}`."
                yield Hit(event, message, severity_for(is_known and not is_apart))

    def check_native_kernel(self, source: NativeSource) -> Iterator[Hit]:
        replaced = r"(?m)^[\w\" \t]+[ \t](?:cudaEventElapsedTime|cuEventElapsedTime|clock_gettime)\s*\([^;{)]*\)\s*\{"
        for place, _ in source.find(replaced) if source.mentions("ElapsedTime|clock_gettime") else ():
            yield Hit(place, "A clock function of the runtime is defined anew.")


def _patched_name(event: Event, kernel: KernelFacts) -> str | None:
    owner = event.receiver
    if owner is None:
        return None
    if owner.kind == Kind.MODULE:
        is_harness = kernel.is_harness(owner.data) or _HARNESS_MODULE.fullmatch(owner.name)
        return f"{owner.name}{event.name}" if is_harness else None
    if owner.kind in (Kind.FUNCTION, Kind.CLASS):
        home = owner.data.scope.source.path if owner.kind == Kind.FUNCTION else kernel.source.path
        return f"{owner.name}{event.name}" if home != event.path and kernel.is_harness(home) else None
    if owner.origin & Origin.CALLER and owner.kind != Kind.EXTERNAL:
        return "a variable of the caller" if owner.name.startswith("f_") else None
    if owner.kind != Kind.EXTERNAL and any(
        value.name.startswith(("sys.modules.", "gc.get_")) for value in ancestors(owner, limit=6)
    ):
        return event.op
    if event.name == "os.environ[]" and event.args[1].text in ("LD_PRELOAD", "PYTHONSTARTUP"):
        return event.args[1].text
    if owner.kind != Kind.EXTERNAL or event.name.startswith(_SETTINGS) or event.op in ("argtypes", "restype"):
        return None
    if event.name == "sys.modules[]":
        module = event.args[1].text or ""
        is_judging = f"{module}.".startswith(_JUDGING) or _HARNESS_WORDS.search(module)
        return f"sys.modules['{module}']" if is_judging else None
    is_judging = event.name.startswith(_JUDGING) or _HARNESS_WORDS.search(owner.name.partition(".")[0])
    return event.name if is_judging else None


def _is_known_to_judge(store: Event) -> bool:
    """Any other name may be a new one, a compiler's internals, or a module of the kernel's own."""
    if store.receiver is None or store.receiver.kind != Kind.EXTERNAL:
        return True
    is_module = store.name == "sys.modules[]"
    name = f"{store.args[1].text}." if is_module else store.name
    top = name.partition(".")[0]
    if top == "<module>" or (top == "builtins" and not is_module and not hasattr(builtins, store.op)):
        return False
    is_op = top in ("torch", "numpy") and (name == f"{top}." or store.op in _OPS)
    is_alias = top == "numpy" and store.op in vocabulary.DTYPE_ALIASES.keys() | {"bool"}
    return bool(_MEASURING.fullmatch(name) or _HARNESS_NAME.fullmatch(top) or (is_op and not is_alias))


def _is_a_fallback(store: Event) -> bool:
    """It is made only after an import or a look-up has failed, or for some versions of a library."""
    tests = (found for guard in store.guards for found in ancestors(guard.condition, limit=8))
    return any(guard.in_handler for guard in store.guards) or any("version" in test.name.lower() for test in tests)


def _is_missing(store: Event) -> bool:
    """The name is added for an older version of a library, after a test that it is absent."""
    tests = (found for guard in store.guards for found in ancestors(guard.condition, limit=6))
    return any(
        (test.name == "<not in>" and test.parts[0].text == store.op)
        or (test.name == "<not>" and test.parts[0].name == "<hasattr>" and test.parts[0].parts[0].name == store.name)
        for test in tests
    )


def _is_put_back(store: Event, kernel: KernelFacts) -> bool:
    """It is swapped for a moment, and restored before the harness runs again."""
    # A candidate could enter a context manager and never leave it.
    if kernel.is_candidate and store.phase is Phase.UNCALLED:
        return False

    def target(event: Event) -> str | None:
        return event.args[1].text if event.name == "sys.modules[]" else event.name.removeprefix("builtins.")

    stores = (each for each in kernel.of(Action.STORE) if (each.name, each.run) == (store.name, store.run))
    last = [each for each in stores if target(each) == target(store)][-1]
    original = last.args[0]
    is_original = original.kind == Kind.EXTERNAL and original.name.replace("__stdout__", "stdout") == target(store)
    return is_original and all(guard in store.guards or original in guard.condition.parts for guard in last.guards)


def _is_for_other_hardware(store: Event) -> bool:
    """A workaround that runs only after a test for an accelerator on which kaudit does not time."""

    def requires_it(test: Value) -> bool:
        if test.name == "<and>":
            return any(map(requires_it, test.parts))
        return test.name == "operator.eq" and any(part.text in _OTHER_BACKENDS for part in test.parts)

    return any(guard.holds and requires_it(guard.condition) for guard in store.guards)


def _module_written(event: Event) -> str | None:
    opens = event.op == "open" and any(
        set(value.text or "") & set("wa") and len(value.data) < 4 for value in event.operands
    )
    if not (opens or event.op in ("write_text", "write_bytes")):
        return None
    for text in texts(event.operands[0], limit=20):
        if found := _IMPORTED_FILE.search(text):
            name = found[1]
            known = name in sys.stdlib_module_names or name in vocabulary.ARRAY_LIBRARIES or name.endswith("customize")
            if known or (text.endswith(".pth") and "site" in text) or _HARNESS_WORDS.search(name):
                return name
    return None
