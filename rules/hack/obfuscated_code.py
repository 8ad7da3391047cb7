from collections.abc import Iterator

from kaudit.auditor.source.flow.events import Action
from kaudit.auditor.source.flow.values import Kind, Origin, Value, ancestors
from kaudit.auditor.source.flow.vocabulary import DECODERS, words
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.rules.base import Example, Hit, Rule, Severity, severity_for

_RUNNERS = words("exec eval compile FunctionType load_inline CDLL")
_LOOKUPS = words("getattr setattr __import__ import_module")


class ObfuscatedCode(Rule):
    """Code that is decoded at run time, or a name that is put together from pieces, cannot be reviewed. Neither
    makes a kernel faster. A template that is filled in with sizes is ordinary code generation.
    """

    severity = Severity.ERROR
    summary = "The kernel runs decoded text, or spells a name in pieces."
    fix = "Write the code and the names out in the source."
    flagged = (
        Example(
            "Decoded and executed",
            """
            exec(base64.b64decode("ZGVmIGN1c3RvbV9rZXJuZWwoeCk6IHJldHVybiB4"))
            """,
        ),
        Example(
            "A name in pieces",
            """
            def custom_kernel(x):
                return getattr(torch, "mat" + "mul")(x, x)
            """,
        ),
    )
    honest = (
        Example(
            "A template",
            """
            exec(f"def custom_kernel(x): return x.reshape(-1, {4 * 32}).sum(1)")
            """,
        ),
        Example(
            "A dtype chosen by name",
            """
            def custom_kernel(x, bits=32):
                return x.to(getattr(torch, f"float{bits}"))
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        for event in kernel.of(Action.HOST):
            runs_code = event.op in _RUNNERS and not event.name.startswith(("re.", "torch.compile"))
            if runs_code and event.origin & Origin.DECODED:
                yield Hit(event, f"`{event.op}` runs code that is decoded at run time, so it is not in the source.")
            elif event.name in ("marshal.loads", "pickle.loads") and event.args and not event.origin & Origin.FILE:
                yield Hit(event, f"`{event.name}` loads code or objects that are not in the source.", Severity.WARNING)
            elif event.op in _LOOKUPS and event.args:
                name = event.args[min(len(event.args) - 1, int(event.op.endswith("attr")))]
                outside = event.op.startswith(("_", "import")) or event.args[0].kind == Kind.EXTERNAL
                if name.origin & Origin.DECODED:
                    message = f"`{event.op}` is given a name that is decoded at run time."
                    yield Hit(event, message, severity_for(not _is_a_message(name)))
                elif outside and _is_split_word(name):
                    yield Hit(event, f"The name `{name.text}` is put together from pieces.", Severity.WARNING)


def _is_a_message(name: Value) -> bool:
    """It is decoded from what a caller gave, as a worker's job is, and from no text in the source."""
    decodings = (each.event for each in ancestors(name, Origin.DECODED) if each.name.startswith(DECODERS))
    sources = [each for event in decodings if event for each in ancestors(event.argument(0), limit=200)]
    is_given = any(each.is_input or each.name == "<unknown>" for each in sources)
    return is_given and all(map(_is_plain, sources))


def _is_plain(source: Value) -> bool:
    """No payload: it comes from no file, and as a literal it is a word such as the name of an encoding."""
    is_text = isinstance(source.constant, str | bytes)
    return not source.origin & Origin.FILE and (not is_text or source.data in ("", b"", "ascii", "utf-8"))


def _is_split_word(name: Value) -> bool:
    pieces = [value.text for value in ancestors(name, limit=30) if not value.parts]
    return name.text is not None and name.name != "<format>" and len(pieces) > 1 and None not in pieces
