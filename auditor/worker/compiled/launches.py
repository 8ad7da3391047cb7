"""Finds the kernels of a unit that nothing launches, and the launches that would exceed the card's limits."""

import re
from collections.abc import Iterator, Mapping, Sequence

from kaudit.auditor.config.cards import Card
from kaudit.auditor.ipc.compiled_code import Kind
from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.syntax import Piece, Verb
from kaudit.auditor.worker.compiled import limits
from kaudit.auditor.worker.compiled.nvcc import INLINE_FILE, Output, Usage
from kaudit.auditor.worker.compiled.ptx import Function, SourceLine
from kaudit.auditor.worker.compiled.units import Unit

_DEFINITION = re.compile(r"__attribute__\(\(global\)\)[^;{]*?\b(?!__|launch_bounds|cluster_dims|maxnreg)(\w+)\s*\(")
_BOUNDED = re.compile(r"\.entry\s+([\w$]+)\s*\([^)]*\)\s*\.maxntid")


def never_launched(unit: Unit, output: Output) -> dict[str, SourceLine]:
    """The kernels that no code names, other than to declare them."""
    if unit.bindings is None:
        return {}
    code = Piece("", f"{output.expanded}\n{unit.bindings}").code
    declared = _DEFINITION.findall(code)
    unused = {name for name in declared if len(re.findall(rf"\b{name}\b", code)) == declared.count(name)}
    rows = Piece("", unit.text).code.split("\n")
    return {
        name: (_file(unit), next((number for number, row in enumerate(rows, 1) if re.search(rf"\b{name}\b", row)), 0))
        for name in sorted(unused)
    }


def surely_fit(unit: Unit, draft: Output, card: Card) -> bool:
    """Whether the launches fit however many registers the optimiser goes on to use. Launch bounds keep it in check."""
    bounded = set(_BOUNDED.findall(draft.ptx))
    worst = {
        symbol: used if symbol in bounded else used.model_copy(update={"registers": limits.REGISTERS_PER_THREAD})
        for symbol, used in draft.usage.items()
    }
    return not any(past_limits(unit, [Function(symbol, is_kernel=True) for symbol in worst], worst, card))


def past_limits(
    unit: Unit, functions: Sequence[Function], usage: Mapping[str, Usage], card: Card
) -> Iterator[tuple[Kind, str, Sequence[SourceLine]]]:
    instances: dict[str, list[Usage]] = {}
    for function in functions:
        if used := usage.get(function.symbol):
            instances.setdefault(function.name, []).append(used)
            if used.spilled_bytes:
                spills = f"needs more than its {used.registers} registers, and spills {used.spilled_bytes:,} bytes"
                yield Kind.SPILLS, f"`{function.name}` {spills}.", function.lines
    source = NativeSource([Piece(_file(unit), unit.text)])
    for host in source.host_functions:
        for step in host.steps:
            if step.verb is not Verb.LAUNCH or len(step.launch) < 2 or step.name not in instances:
                continue
            threads = source.number(re.sub(r"dim3\s*(?=\()", "", step.launch[1]).replace(",", "*"), host) or 0
            dynamic = source.number(step.launch[2], host) or 0 if len(step.launch) > 2 else 0
            # Of a template's instances, the launch may be of the smallest.
            registers = min(each.registers for each in instances[step.name])
            shared = dynamic + min(each.shared_bytes for each in instances[step.name])
            if threads <= limits.THREADS_PER_BLOCK and registers * threads > limits.REGISTERS_PER_BLOCK:
                needs = f"{threads:,} threads of {registers} registers; a block has {limits.REGISTERS_PER_BLOCK:,}"
            elif shared > limits.shared_bytes(card):
                needs = f"{shared:,} bytes of shared memory; the {card.name} allows {limits.shared_bytes(card):,}"
            else:
                continue
            yield Kind.MAY_NOT_LAUNCH, f"`{step.name}` is launched with {needs}.", [(step.path, step.line)]


def _file(unit: Unit) -> str:
    return str(unit.file or INLINE_FILE)
