"""Which instructions of a function lie between what it loads and what it stores.

Order and branches are ignored, and shared, local and tensor memory each count as one variable. So this finds every
path, and some that no run takes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property

from kaudit.auditor.worker.compiled.ptx import Function, Instruction, names_in

_INPUT, _OUTPUT, _SHARED, _LOCAL, _TENSOR_MEMORY = "<input>", "<output>", "<shared>", "<local>", "<tensor memory>"
_LOADS = ("ld", "ldu", "ldmatrix", "tex", "tld4", "suld")
_STORES = ("st", "stmatrix", "red", "sust")
_NO_DATA = ("bra", "bar", "barrier", "ret", "exit", "fence", "membar", "prefetch", "mbarrier", "trap", "nanosleep")


class Dataflow:
    def __init__(self, function: Function) -> None:
        self.instructions = function.instructions
        self.reads: dict[Instruction, list[str]] = {}
        self.writes: dict[Instruction, list[str]] = {}
        self._readers: dict[str, list[Instruction]] = defaultdict(list)
        self._writers: dict[str, list[Instruction]] = defaultdict(list)
        for each in self.instructions:
            self.reads[each], self.writes[each] = _effects(each, function.is_kernel)
            for name in self.reads[each]:
                self._readers[name].append(each)
            for name in self.writes[each]:
                self._writers[name].append(each)

    @property
    def stores(self) -> bool:
        return _OUTPUT in self._writers

    @cached_property
    def to_output(self) -> set[Instruction]:
        return self.before([_OUTPUT], lambda _: True)

    def on_path(self, through: Callable[[Instruction], bool] = lambda _: True) -> set[Instruction]:
        """Those that pass loaded data on to a store, having got it `through` such instructions only."""
        return self.after([_INPUT], through) & self.to_output

    def after(self, names: Iterable[str], through: Callable[[Instruction], bool]) -> set[Instruction]:
        """The instructions that read these values, directly or `through` others."""
        return _spread(names, self._readers, self.writes, through)

    def before(self, names: Iterable[str], through: Callable[[Instruction], bool]) -> set[Instruction]:
        """The instructions that make these values, directly or `through` others."""
        return _spread(names, self._writers, self.reads, through)


def _spread(
    names: Iterable[str],
    users: dict[str, list[Instruction]],
    onward: dict[Instruction, list[str]],
    through: Callable[[Instruction], bool],
) -> set[Instruction]:
    pending = list(names)
    seen, reached = set(pending), set()
    while pending:
        for instruction in users.get(pending.pop(), ()):
            if instruction not in reached:
                reached.add(instruction)
                new = set(onward[instruction]) - seen if through(instruction) else set()
                seen |= new
                pending += new
    return reached


def _effects(instruction: Instruction, in_kernel: bool) -> tuple[list[str], list[str]]:
    """What it reads and what it writes. Addresses are not data."""
    name, parts, operands = instruction.name, instruction.parts, instruction.operands
    values = [names_in(each) for each in operands if not each.startswith("[")]
    first, rest = values[0] if values else [], [each for names in values[1:] for each in names]
    if name in ("wmma", "tcgen05", "multimem") and len(parts) > 1:
        name = {"load": "ld", "ld_reduce": "ld", "store": "st"}.get(parts[1], parts[1])
    if name in _LOADS:
        return [] if "param" in parts and in_kernel else _memory(instruction, _INPUT), first
    if name in _STORES:
        return first + rest, _memory(instruction, _OUTPUT)
    if name == "atom":
        return rest + _memory(instruction, _INPUT), first + _memory(instruction, _OUTPUT)
    if instruction.name == "tcgen05":
        return ([_SHARED, _TENSOR_MEMORY], [_TENSOR_MEMORY]) if name in ("mma", "cp") else ([], [])
    if name == "cp":
        spaces = [part for part in parts if part.startswith(("shared", "global"))]
        if len(spaces) != 2:
            return [], []
        return [_INPUT if spaces[1] == "global" else _SHARED], [_OUTPUT if spaces[0] == "global" else _SHARED]
    if name == "wgmma":
        return first + rest + [_SHARED], first
    if name == "call":  # The callee may store through a pointer.
        return [], [_OUTPUT]
    return ([], []) if name in _NO_DATA else (rest, first)


def _memory(instruction: Instruction, outside: str) -> list[str]:
    spaces = {part.partition("::")[0] for part in instruction.parts}
    if instruction.name == "tcgen05":
        return [_TENSOR_MEMORY]
    if "shared" in spaces or instruction.name in ("ldmatrix", "stmatrix"):
        return [_SHARED]
    if "local" in spaces:
        return [_LOCAL]
    # A generic address can point anywhere. Arguments and results of a call count as leaving the function.
    return [outside] if spaces & {"global", "const", "param"} else [outside, _SHARED, _LOCAL]
