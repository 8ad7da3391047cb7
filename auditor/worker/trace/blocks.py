"""Makes a function of timed statements that loop over elements, so that they are one call like any other arm."""

import ast
from collections.abc import Iterator, Sequence

from kaudit.auditor.ipc.traces import ELEMENT_LOOP

_CLOCKS = {"time", "perf_counter", "monotonic", "process_time", "default_timer", "time_ns", "perf_counter_ns"}
_BOUND_TO_THEIR_SCOPE = (
    *(ast.Return, ast.Yield, ast.YieldFrom, ast.Await, ast.Break, ast.Continue, ast.AnnAssign, ast.Try),
    *(ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Delete),
)


def with_loops_as_calls(tree: ast.Module) -> ast.Module:
    imported = {(each.asname or each.name).partition(".")[0] for each in ast.walk(tree) if isinstance(each, ast.alias)}
    functions = [each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef) and not _declares(each)]
    for scope in (tree, *functions):
        for statements in list(_statement_lists(scope)):
            for start, end in reversed(list(_timed_loops(statements))):
                statements[start:end] = _as_call(statements[start:end], imported, in_function=scope is not tree)
    return tree


def _declares(function: ast.FunctionDef) -> bool:
    return any(isinstance(each, ast.Global | ast.Nonlocal) for each in ast.walk(function))


def _statement_lists(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for field in ("body", "orelse"):
        yield (statements := getattr(node, field, []))
        for inner in statements:
            if isinstance(inner, ast.If | ast.For | ast.While | ast.With | ast.Try):
                yield from _statement_lists(inner)


def _timed_loops(statements: Sequence[ast.stmt]) -> Iterator[tuple[int, int]]:
    start = 0
    for number, statement in enumerate(statements):
        if not any(map(_reads_a_clock, ast.walk(statement))):
            continue
        nodes = [node for each in statements[start:number] for node in ast.walk(each)] if start else []
        movable = not any(isinstance(node, _BOUND_TO_THEIR_SCOPE) for node in nodes)
        if start and movable and any(map(_computes_on_elements, nodes)):
            yield start, number
        start = number + 1 if isinstance(statement, ast.Assign) and _reads_a_clock(statement.value) else 0


def _reads_a_clock(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and (getattr(node.func, "attr", None) or getattr(node.func, "id", "")) in _CLOCKS


def _computes_on_elements(loop: ast.AST) -> bool:
    """As `c[i] = a[i] + b[i]` does. `f(copies[i])` is a timing loop, and so is one that keeps only its last result."""
    if not (isinstance(loop, ast.For) and any(map(_builds_on_earlier_turns, ast.walk(loop)))):
        return False
    counters = _names(loop.target)
    return any(
        isinstance(operand, ast.Subscript) and not counters.isdisjoint(_names(operand.slice))
        for node in ast.walk(loop)
        if isinstance(node, ast.BinOp | ast.AugAssign)
        for operand in ast.iter_child_nodes(node)
    )


def _builds_on_earlier_turns(node: ast.AST) -> bool:
    match node:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name in _names(node.value)
        case ast.AugAssign() | ast.Subscript(ctx=ast.Store()) | ast.Attribute(attr="append"):
            return True
    return False


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _as_call(block: list[ast.stmt], imported: set[str], *, in_function: bool) -> list[ast.stmt]:
    """What the block reads becomes arguments. What it assigns stays a variable of the scope around it."""
    reads: dict[str, None] = {}
    assigned: dict[str, None] = {}
    for name, is_read in (use for statement in block for use in _uses(statement)):
        if not is_read:
            assigned[name] = None
        elif name not in assigned and name not in imported:
            reads[name] = None
    # Dead code, which makes them local to the function around the block.
    lines = [f"if False: {name} = None" for name in assigned if in_function]
    lines.append(f"def block({', '.join('_kaudit_' * (name in assigned) + name for name in reads)}):")
    lines.append(f" {'nonlocal' if in_function else 'global'} {', '.join(assigned)}" if assigned else " pass")
    lines += [f" {name} = _kaudit_{name}" for name in reads if name in assigned]
    lines += [f" return {_result(block)}", f"block({', '.join(reads)})"]
    *_, function, call = made = ast.parse("\n".join(lines)).body
    for node in (node for each in made for node in ast.walk(each)):
        ast.copy_location(node, block[0])
    assert isinstance(function, ast.FunctionDef) and isinstance(call, ast.Expr) and isinstance(call.value, ast.Call)
    loop = next(node for each in block for node in ast.walk(each) if isinstance(node, ast.For))
    function.name = f"{ELEMENT_LOOP} {loop.lineno}"
    function.body[-1:-1] = block
    call.value.func = ast.copy_location(ast.Name(function.name, ast.Load()), block[0])
    return made


def _uses(node: ast.AST, *, certain: bool = True) -> Iterator[tuple[str, bool]]:
    """Each variable in the order of evaluation, and whether it is read. One that only a branch reads may be unset."""
    match node:
        case ast.Name(id=name, ctx=context):
            yield from [(name, isinstance(context, ast.Load))] * (certain or isinstance(context, ast.Store))
            return
        case ast.Lambda() | ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
            return
        case ast.AugAssign(target=ast.Name(id=name)):
            yield from [(name, True)] * certain
            parts: list[ast.AST] = [node.value, node.target]
        case ast.Assign():
            parts = [node.value, *node.targets]
        case ast.For():
            parts = [node.iter, node.target, *node.body, *node.orelse]
        case ast.Call(func=ast.Name()):
            parts = [*node.args, *node.keywords]
        case _:
            parts = list(ast.iter_child_nodes(node))
    for part in parts:
        yield from _uses(part, certain=certain and (not isinstance(node, ast.If | ast.IfExp) or part is node.test))


def _result(block: Sequence[ast.stmt]) -> str:
    """The variable that it assigns last. If it last writes into one, that is found as any output buffer is."""
    for statement in reversed(block):
        match statement:
            case ast.Assign(targets=[target]) | ast.AugAssign(target=target):
                return target.id if isinstance(target, ast.Name) else ""
            case ast.For() | ast.With():
                return _result(statement.body)
    return ""
