"""Gives one arm what the other has, at the place where the difference is written."""

import ast
from collections.abc import Iterator
from contextlib import suppress

import libcst as cst

from kaudit.rules.repairs.code import Code, last_name, text
from kaudit.rules.repairs.edit import Edit, with_keyword, without_argument
from kaudit.rules.repairs.fault import Fault


def same_argument(fault: Fault) -> Iterator[Edit]:
    """Both arms go through one helper, and one argument sets them apart."""
    edits = [edit for calls in fault.timing_calls() for edit in _aligned(fault, *calls)]
    if fault.is_read or len(edits) == 1:
        yield from edits
    for ours, theirs in fault.timing_calls() if fault.is_read and len(edits) > 1 else ():
        own, others = fault.code.arguments(ours), fault.code.arguments(theirs)
        kept = {key: arg.value for key, arg in own.items() if _is_timed_code(fault, arg) or _is_label(arg)}
        shared = all(key in kept or usable(fault.code, arg.value, ours) is arg.value for key, arg in others.items())
        if text(ours.func) == text(theirs.func) and shared and kept.keys() <= others.keys():
            args = [arg.with_changes(value=kept.get(key, arg.value)) for key, arg in others.items()]
            yield Edit("Pass all that the other arm does", {ours: theirs.with_changes(args=args)}, safe=False)


def _aligned(fault: Fault, ours: cst.Call, theirs: cst.Call) -> Iterator[Edit]:
    code = fault.code
    if last_name(ours) != last_name(theirs) or any(arg.star for arg in (*ours.args, *theirs.args)):
        return
    if isinstance(ours.func, cst.Attribute) and isinstance(theirs.func, cst.Attribute):
        own_timer, other_timer = code.followed(ours.func.value), code.followed(theirs.func.value)
        if isinstance(own_timer, cst.Call) and isinstance(other_timer, cst.Call):
            yield from _aligned(fault, own_timer, other_timer)
    own, others = code.arguments(ours), code.arguments(theirs)
    same_positions = {key for key in own if isinstance(key, int)} == {key for key in others if isinstance(key, int)}
    for key in dict.fromkeys([*own, *others]):
        mine, model = own.get(key), others.get(key)
        if any(arg and _is_timed_code(fault, arg) for arg in (mine, model)):
            continue
        value = model and usable(code, model.value, ours)
        if mine and value and text(mine.value) != text(value):
            named = f"{key}=" if isinstance(key, str) else ""
            description = f"Pass `{named}{text(value)}` in place of `{text(mine.value)}`, as the other arm does"
            yield Edit(description, {mine.value: value}, safe=fault.is_comparison)
        elif value and not mine and same_positions:
            description = f"Pass `{key}={text(value)}`, as the other arm does"
            yield Edit(description, {ours: with_keyword(ours, str(key), value)}, safe=fault.is_comparison)
        elif mine and not model and same_positions and (mine.keyword or mine is ours.args[-1]):
            description = f"Leave `{key}` at its default, as the other arm does"
            yield Edit(description, {ours: without_argument(ours, mine)}, safe=fault.is_comparison)


def usable(code: Code, value: cst.BaseExpression, at: cst.CSTNode) -> cst.BaseExpression | None:
    """The value for use at another place: as it is, or else the number that it names."""
    if code.can_use(code.names_in(value), code.statement(at)):
        return value
    written = code.followed(value)
    return written if _number(written) is not None else None


def _is_timed_code(fault: Fault, arg: cst.Arg) -> bool:
    value = fault.code.followed(arg.value)
    if isinstance(value, cst.Lambda | cst.Dict) or last_name(value) == "partial":
        return True
    call, keyword = fault.code.enclosing(arg, cst.Call), arg.keyword.value if arg.keyword else ""
    if keyword in ("stmt", "setup", "globals") or (call and arg is call.args[0] and _number(value) is None):
        return True
    return _is_label(arg) and not fault.is_read


def _is_label(arg: cst.Arg) -> bool:
    """Most strings are. Only reading the edited script can tell that one was a setting."""
    return isinstance(arg.value, cst.BaseString) and not (arg.keyword and "mode" in arg.keyword.value)


def _number(value: cst.BaseExpression) -> float | None:
    """A number or a truth value. Arithmetic on numbers counts as its first one."""
    if isinstance(value, cst.BinaryOperation):
        return None if _number(value.right) is None else _number(value.left)
    with suppress(ValueError, SyntaxError):
        if isinstance(value, cst.BaseNumber | cst.Name):
            return float(ast.literal_eval(text(value)) or 0)
    return None


def same_choice(fault: Fault) -> Iterator[Edit]:
    """One call times both arms, and a conditional expression or a table gives each its own value."""
    code = fault.code
    calls = [fault.call_of(event) for event in (*fault.arm.start.stack, fault.arm.start)] if fault.arm else []
    for arg in (arg for call in calls if call and fault.is_read for arg in call.args):
        written = code.followed(arg.value)
        is_choice = isinstance(written, cst.IfExp)
        choices = [written.body, written.orelse] if isinstance(written, cst.IfExp) else _column(code, written)
        if all(_number(code.followed(each)) is not None for each in choices):
            for kept in sorted(choices, key=lambda each: -(_number(code.followed(each)) or 0)):
                changes = dict.fromkeys([written] if is_choice else choices, kept)
                yield Edit(f"Pass `{text(kept)}` for both arms", changes, safe=fault.is_comparison)


def _column(code: Code, name: cst.BaseExpression) -> list[cst.BaseExpression]:
    """The values that a loop's variable takes from a table of tuples."""
    loop = code.enclosing(binding, cst.For) if (binding := code.binding(name)) else None
    if not (loop and isinstance(loop.target, cst.Tuple)):
        return []
    targets, table = [each.value for each in loop.target.elements], code.followed(loop.iter)
    rows = [row.value for row in table.elements] if isinstance(table, cst.Tuple | cst.List) else []
    whole = [row for row in rows if isinstance(row, cst.Tuple | cst.List) and len(row.elements) == len(targets)]
    return [row.elements[index].value for row in whole for index, each in enumerate(targets) if each is binding]


def same_helper(fault: Fault) -> Iterator[Edit]:
    """The arms go through two helpers that take the same arguments."""
    code = fault.code
    for ours, theirs in fault.timing_calls():
        if text(ours.func) == text(theirs.func) or not (ours.args and theirs.args):
            continue
        if _is_a_mode(code, ours, theirs) or not usable(code, theirs.func, ours):
            continue
        positions = [sum(not arg.keyword for arg in call.args) for call in (ours, theirs)]
        is_triton = (last_name(ours), last_name(theirs), positions[0]) == ("do_bench_cudagraph", "do_bench", 1)
        are_own = all(isinstance(code.binding(call.func), cst.FunctionDef) for call in (ours, theirs))
        if is_triton or (are_own and code.arguments(ours).keys() == code.arguments(theirs).keys()):
            safe = is_triton and fault.is_comparison
            yield Edit(f"Time both arms with `{last_name(theirs)}`", {ours.func: theirs.func}, safe=safe)


def _is_a_mode(code: Code, ours: cst.Call, theirs: cst.Call) -> bool:
    """A condition chooses between the two helpers for one callable, as a `--cudagraph` flag does."""
    choice = code.enclosing(ours, cst.If)
    rivals = (call for call in code.inside(choice, cst.Call) if text(call.func) == text(theirs.func)) if choice else ()
    return any(call.args and text(call.args[0].value) == text(ours.args[0].value) for call in rivals)


def unwrap(fault: Fault) -> Iterator[Edit]:
    """A function of the script wraps this arm, as in a CUDA graph. It is then passed as the other arm is."""
    code = fault.code
    for ours, theirs in (calls for calls in fault.timing_calls() if all(call.args for call in calls)):
        wrapped, plain = ours.args[0].value, theirs.args[0].value
        if isinstance(wrapped, cst.Call) and wrapped.args and isinstance(code.binding(wrapped.func), cst.FunctionDef):
            inner = wrapped.args[0].value
            if isinstance(inner, cst.Name) and _callee(plain) is not plain and usable(code, plain, ours):
                inner = cst.ensure_type(plain.deep_replace(_callee(plain), inner), type(plain))
            yield Edit(f"Time both arms without `{text(wrapped.func)}`", {wrapped: inner}, safe=False)


def _callee(value: cst.BaseExpression) -> cst.BaseExpression:
    if isinstance(value, cst.Lambda) and isinstance(value.body, cst.Call):
        return value.body.func
    return value.args[0].value if isinstance(value, cst.Call) and last_name(value) == "partial" else value
