"""Reduces both arms' samples in one way, and divides each total by its own count."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import libcst as cst

from kaudit.rules.repairs.arguments import usable
from kaudit.rules.repairs.code import Code, last_name, text
from kaudit.rules.repairs.edit import Edit, expression, operand
from kaudit.rules.repairs.fault import Fault

_BEST_FIRST = ("median", "mean", "fmean", "average", "min", "amin", "max", "amax")
_MOST_STEPS = 40
_MOST_QUANTILES = 9


class _Summary(NamedTuple):
    node: cst.BaseExpression
    name: str
    samples: cst.BaseExpression
    of: Callable[[cst.BaseExpression], cst.BaseExpression]
    """The same summary of other samples."""
    needs: cst.BaseExpression | None = None


def _sources(code: Code, value: cst.BaseExpression) -> Iterator[cst.BaseExpression]:
    """What a figure is computed from, the nearest first, through variables and the script's functions."""
    pending = [value]
    for value in pending:
        yield value
        match value:
            case _ if len(pending) > _MOST_STEPS:
                pass
            case cst.Name() if assigned := code.assigned(value):
                pending.append(assigned)
            case cst.BinaryOperation():
                pending += [value.left, value.right]
            case cst.Call() if isinstance(function := code.binding(value.func), cst.FunctionDef):
                pending += [each.value for each in code.inside(function, cst.Return) if each.value]
            case cst.Call(func=cst.Attribute(value=owner), args=[]):
                pending.append(owner)
            case cst.Call(args=[first, *_]):
                pending.append(first.value)


def _summary(node: cst.BaseExpression) -> _Summary | None:
    name = last_name(node)
    match node:
        case cst.Call(func=function, args=[only]) if name in _BEST_FIRST:
            return _Summary(node, name, only.value, lambda each: cst.Call(function, [cst.Arg(each)]), function)
        case cst.Call(func=cst.Attribute(value=owner), args=[]) if name in _BEST_FIRST:
            return _Summary(node, name, owner, lambda each: expression(f"{{each}}.{name}()", each=operand(each)))
        case cst.Attribute(value=owner) if name in _BEST_FIRST:
            return _Summary(node, name, owner, lambda each: expression(f"{{each}}.{name}", each=operand(each)))
        case cst.BinaryOperation(left=cst.Call(args=[only]) as total, operator=cst.Divide()) if (
            last_name(total) == "sum"
        ):
            return _Summary(node, "mean", only.value, _mean)
        case cst.Subscript(value=cst.Call(args=[only]) as ordered, slice=[index]) if last_name(ordered) == "sorted":
            ends = {"0": "min", "-1": "max"}
            if end := ends.get(text(index)):
                return _Summary(node, end, only.value, lambda each: expression(f"{end}({{each}})", each=each))
    return None


def _mean(samples: cst.BaseExpression) -> cst.BaseExpression:
    return expression("sum({one}) / len({other})", one=samples, other=samples.deep_clone())


def same_statistic(fault: Fault) -> Iterator[Edit]:
    code, ratio = fault.code, fault.ratio()
    sides = (
        (next(filter(None, map(_summary, _sources(code, side))), None) for side in (ratio.left, ratio.right))
        if ratio
        else ()
    )
    found = sorted(filter(None, sides), key=lambda each: _BEST_FIRST.index(each.name))
    for kept, changed in (found, found[::-1]) if len(found) == 2 and found[0].name != found[1].name else ():
        # A method of an array need not exist on the other arm's list, and a mean must not take its samples twice.
        is_method = kept.needs is None and isinstance(kept.node, cst.Call | cst.Attribute)
        if is_method and (changed.needs is not None or type(changed.node) is not type(kept.node)):
            continue
        if kept.of is _mean and not isinstance(changed.samples, cst.Name):
            continue
        if kept.needs is None or usable(code, kept.needs, changed.node):
            new = kept.of(changed.samples)
            new = operand(new) if isinstance(code.parent(changed.node), cst.BinaryOperation | cst.Attribute) else new
            yield Edit(f"Use the {kept.name} for both arms", {changed.node: new})


def same_quantile(fault: Fault) -> Iterator[Edit]:
    """Each arm's timer returns several quantiles, and the ratio takes two that stand at different positions."""
    code, ratio = fault.code, fault.ratio()
    picks = [_pick(code, side) for side in (ratio.left, ratio.right)] if ratio and fault.is_read else []
    match picks:
        case [(_, int() as position, _), (node, _, options)] if position < len(options):
            yield Edit("Use the same quantile for both arms", {node: options[position]})


def _pick(code: Code, figure: cst.BaseExpression) -> tuple[cst.CSTNode, int, list[cst.BaseExpression]] | None:
    """What picks one of several results, the position that it picks, and what would pick each position."""
    for node in _sources(code, figure):
        match node, code.parent(code.binding(node) or node):
            case cst.Subscript(slice=[cst.SubscriptElement(cst.Index(cst.Integer() as index))]), _:
                return index, index.evaluated_value, [cst.Integer(str(each)) for each in range(_MOST_QUANTILES)]
            case cst.Name(), cst.Element() as element if isinstance(targets := code.parent(element), cst.Tuple):
                names = [each.value for each in targets.elements]
                if "_" not in map(text, names):
                    return node, targets.elements.index(element), names
    return None


def own_count(fault: Fault) -> Iterator[Edit]:
    """A total is divided by another number than that of the calls in it."""
    code, ratio = fault.code, fault.ratio()
    for arm in (fault.arm, fault.other) if ratio and fault.is_read else ():
        if not (ratio and arm and arm.calls and (start := fault.start_of(arm))):
            continue
        timed = fault.timed_statement(arm)
        loop = code.enclosing(timed, cst.For) if timed else None
        is_counted = loop and loop in code.block(start) and isinstance(loop.iter, cst.Call) and len(loop.iter.args) == 1
        written = loop.iter.args[0].value if loop and is_counted and isinstance(loop.iter, cst.Call) else None
        for step in (each for side in (ratio.left, ratio.right) for each in _sources(code, side)):
            if isinstance(step, cst.BinaryOperation) and isinstance(step.operator, cst.Divide):
                count = (written and usable(code, written, step)) or cst.Integer(str(arm.calls))
                if code.line(step) >= code.line(start) and text(count) != text(step.right):
                    yield Edit(f"Divide by `{text(count)}`, the number of calls", {step.right: operand(count)})
