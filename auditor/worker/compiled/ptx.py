"""Parses PTX into functions and instructions, each with the source lines that it was compiled from."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

SourceLine = tuple[str, int]

_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"([^"\n]*)"', re.MULTILINE)
_HEAD = re.compile(r"(?:\.\w+\s+)*\.(entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)")
_LOCATION = re.compile(r"\.loc\s+(\d+\s+\d+\s+\d+)(?:.*\binlined_at\s+(\d+\s+\d+\s+\d+))?")
_INSTRUCTION = re.compile(r"[\s{}]*(?:[\w$]+:(?!:)[\s{}]*)*(?:@!?[%\w]+\s+)?([a-z][\w.:]*)\s*(.*)", re.DOTALL)
_DECLARATION = re.compile(r"\.reg\s*(?:\.\w+\s*)+([^%<]*)$")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s][^,]*")
_NAME = re.compile(r"(?<![\w.])[%A-Za-z_$][\w$]*")


@dataclass(frozen=True, eq=False)
class Instruction:
    opcode: str
    """With its modifiers and types, such as `cvt.rn.f16.f32`."""
    operands: tuple[str, ...]
    lines: tuple[SourceLine, ...]
    """Its own line, then that of each call through which it was inlined."""
    expression: int
    """Equal for neighbouring instructions that come from one place in the source."""

    @cached_property
    def parts(self) -> list[str]:
        return self.opcode.split(".")

    @property
    def name(self) -> str:
        return self.parts[0]


@dataclass
class Function:
    symbol: str
    is_kernel: bool
    instructions: list[Instruction] = field(default_factory=list)
    lines: tuple[SourceLine, ...] = ()
    """Where it is defined."""

    @cached_property
    def name(self) -> str:
        """As written in the source: the last of a mangled symbol's leading names."""
        prefix = re.match(r"_ZN?L?", self.symbol)
        name, rest = self.symbol, self.symbol[prefix.end() :] if prefix else ""
        while prefix and (length := re.match(r"L?(\d+)", rest)):
            end = length.end() + int(length[1])
            name, rest = rest[length.end() : end], rest[end:] if "N" in prefix[0] else ""
        return name


def names_in(operand: str) -> list[str]:
    """Its registers and variables."""
    return _NAME.findall(operand)


def parse(text: str) -> list[Function]:
    files = dict(_FILE.findall(text))
    functions: list[Function] = []
    chains: dict[str, tuple[SourceLine, ...]] = {}
    lines: tuple[SourceLine, ...] = ()
    renamed: dict[str, str] = {}
    pending, expression, scopes = "", 0, count()
    for row in text.partition(".section")[0].split("\n"):
        row = row.partition("//")[0].strip()
        if head := _HEAD.match(row):
            functions.append(Function(head[2], is_kernel=head[1] == "entry"))
            lines, pending, renamed = (), "", {}
        elif not functions:
            continue
        elif location := _LOCATION.match(row):
            own, caller = (" ".join((each or "").split()) for each in location.groups())
            chain = _line(own, files), *(chains.get(caller) or [_line(caller, files)] if caller else ())
            lines = chains[own] = chain[:64]
            functions[-1].lines = functions[-1].lines or lines
            expression += 1
        elif row.endswith(":") or row in ("{", "}", ")") or (row.startswith(".") and ";" not in row):
            continue
        else:
            *statements, pending = f"{pending} {row}".split(";")
            for statement in statements:
                # Inline assembly declares the same few names anew in each block.
                if declared := _DECLARATION.search(statement):
                    renamed |= {name: f"{name}${next(scopes)}" for name in names_in(declared[1])}
                elif found := _INSTRUCTION.match(statement):
                    operands = tuple(each.strip() for each in _OPERAND.findall(_rename(found[2], renamed)))
                    functions[-1].instructions.append(Instruction(found[1], operands, lines, expression))
    return [function for function in functions if function.instructions]


def _line(position: str, files: dict[str, str]) -> SourceLine:
    file, line, _ = position.split()
    return files.get(file, ""), int(line)


def _rename(text: str, renamed: dict[str, str]) -> str:
    return _NAME.sub(lambda name: renamed.get(name[0], name[0]), text) if renamed else text
