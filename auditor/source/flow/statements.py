"""Follows statements: both sides of an open branch, and the body of a loop once."""

from __future__ import annotations

import ast
from abc import abstractmethod
from collections.abc import Callable, Sequence

from kaudit.auditor.source.flow import containers, operators, tensors, vocabulary
from kaudit.auditor.source.flow.events import Action, Loop
from kaudit.auditor.source.flow.expressions import Expressions, trip_count, visitors, worth_unrolling
from kaudit.auditor.source.flow.machine import Flow, Frame
from kaudit.auditor.source.flow.names import external
from kaudit.auditor.source.flow.values import NONE, Kind, Origin, Scope, Value, constant, derived, sequence, unknown
from kaudit.auditor.source.parsing import statements

_CACHE_MISSES = ("KeyError", "AttributeError", "LookupError", "NameError", "IndexError")
MAX_UNROLLED_STEPS = 3000


class Statements(Expressions):
    @abstractmethod
    def decorate(self, target: Value, decorator: Value) -> Value: ...

    @abstractmethod
    def run_generator(self, generator: Value, on_yield: Callable[[Value], None]) -> None: ...

    def execute(self, body: Sequence[ast.stmt]) -> Flow:
        for node in body:
            self.line = node.lineno
            self.steps += 1
            visit = _VISITORS.get(type(node))
            if visit and (flow := visit(self, node)) and flow is not Flow.NEXT:
                return flow
        return Flow.NEXT

    def assign(self, target: ast.expr, value: Value) -> None:
        value = self.conditioned(value) if self.guards else value
        if type(target) is ast.Name:
            self.bind(target.id, value)
        elif isinstance(target, ast.Attribute):
            self.set_attribute(self.evaluate(target.value), target.attr, value)
        elif isinstance(target, ast.Subscript):
            self._assign_item(self.evaluate(target.value), self.evaluate(target.slice), value)
        elif isinstance(target, ast.Tuple | ast.List):
            after_star = False
            for position, element in enumerate(target.elts):
                if isinstance(element, ast.Starred):
                    after_star = True
                    self.assign(element.value, sequence((), "list", containers.any_item(value)))
                else:
                    key = constant(position - len(target.elts) if after_star else position)
                    self.assign(element, containers.get_item(value, key))

    def _assign_item(self, owner: Value, key: Value, value: Value) -> None:
        if tensors.is_tensor(owner) or (owner.is_input and key.text is None):
            target = tensors.view(owner, "[]", (key,)) if owner.kind == Kind.CHOICE else tensors.index(owner, key)
            target.base = target.base or (None if owner.kind == Kind.CHOICE else owner.root)
            tensors.overwrite(self, self.emit(Action.LIBRARY, "operator.setitem", target, (value,)), target)
            return
        for option in owner.options:
            if option.name == "__dict__" and option.kind == Kind.ATTRIBUTE:
                self.set_attribute(option.parts[0], key.text or "<computed>", value)
            elif option.kind == Kind.OBJECT and (method := self.member(option, "__setitem__")):
                self.call(method, (key, value), {})
            elif option.kind != Kind.CONSTANT:
                self.emit(Action.STORE, f"{option.name}[]", option, (value, key))
                containers.set_item(self, option, key, value)

    def visit_Expr(self, node: ast.Expr) -> None:
        if type(node.value) is not ast.Constant:
            self.evaluate(node.value)

    def visit_Assign(self, node: ast.Assign | ast.AnnAssign) -> None:
        if node.value:
            value = self.evaluate(node.value)
            self.line = node.lineno
            for target in node.targets if isinstance(node, ast.Assign) else (node.target,):
                self.assign(target, value)

    visit_AnnAssign = visit_Assign

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        old, operand = self.evaluate(node.target), self.evaluate(node.value)
        name = operators.OPERATORS[type(node.op)]
        if tensors.is_tensor(old) and not self.on_device:
            tensors.apply(self, f"operator.{name.rstrip('_')}_", old, (operand,), {})
        else:
            self.assign(node.target, operators.binary(self, name, old, operand))

    def visit_Return(self, node: ast.Return) -> Flow:
        value = self.evaluate(node.value) if node.value else NONE
        self.line = node.lineno
        self.leave(value)
        return Flow.RETURN

    def leave(self, value: Value) -> None:
        frame, value = self.frame, self.conditioned(value)
        if not self.on_device:
            self.emit(Action.RETURN, "return", None, (value,))
        changes = self.changes_since(frame.journal_start)
        if not frame.scope.captured:
            changes = {place: change for place, change in changes.items() if change[0] is not frame.scope.names}
        frame.exits.append((value, changes, any(guard.stateful for guard in self.guards[frame.guard_count :])))

    def visit_If(self, node: ast.If) -> Flow:
        condition = self.evaluate(node.test)
        known = operators.truth(condition)
        if known is not None:
            return self.execute(node.body if known else node.orelse)
        self.line = node.lineno
        return self.branch(condition, lambda: self.execute(node.body), lambda: self.execute(node.orelse))

    def visit_Match(self, node: ast.Match) -> Flow:
        subject = self.evaluate(node.subject)

        def from_case(position: int) -> Flow:
            if position == len(node.cases):
                return Flow.NEXT
            case = node.cases[position]
            condition = derived("<match>", (subject,))
            if isinstance(case.pattern, ast.MatchValue) and not case.guard:
                condition = operators.binary(self, "eq", subject, self.evaluate(case.pattern.value))
            elif isinstance(case.pattern, ast.MatchAs) and not (case.guard or case.pattern.pattern):
                condition = constant(True)
            known = operators.truth(condition)
            if known is not None:
                return self.execute(case.body) if known else from_case(position + 1)
            return self.branch(condition, lambda: self.execute(case.body), lambda: from_case(position + 1))

        return from_case(0)

    def visit_For(self, node: ast.For | ast.AsyncFor) -> Flow:
        source = self.evaluate(node.iter)
        items, guards, start = containers.known_items(source), self.guards, self.steps
        if items and worth_unrolling(items):
            for item in items:
                self.assign(node.target, item)
                flow = self.execute(node.body)
                self.guards = guards
                if flow in (Flow.RETURN, Flow.RAISE):
                    return flow
                if self.steps - start > MAX_UNROLLED_STEPS:
                    break
            return self.execute(node.orelse)
        count = trip_count(source)
        if count != 0 or source.name != "range":
            self._repeat(node, count, lambda: self.assign(node.target, containers.any_item(source)))
        return self.execute(node.orelse)

    visit_AsyncFor = visit_For

    def visit_While(self, node: ast.While) -> Flow:
        self._repeat(node, None, lambda: self.emit(Action.BRANCH, "while", None, (self.evaluate(node.test),)))
        return self.execute(node.orelse)

    def _repeat(self, node: ast.For | ast.AsyncFor | ast.While, count: int | None, begin: Callable[[], object]) -> None:
        """One pass stands for all, so constants that the body changes stop being constants."""
        names, guards, loops = self.frame.scope.names, self.guards, self.loops
        for inner in statements(node.body, enter_definitions=False):
            if isinstance(inner, ast.Assign | ast.AugAssign):
                for target in inner.targets if isinstance(inner, ast.Assign) else (inner.target,):
                    if type(target) is ast.Name and names.get(target.id, unknown()).kind == Kind.CONSTANT:
                        self.put(names, target.id, derived("<varying>", (names[target.id],)))
        self.loops = (*loops, Loop(count))
        begin()
        self.execute(node.body)
        self.guards, self.loops = guards, loops

    def visit_Try(self, node: ast.Try) -> Flow:
        def handle(position: int) -> Flow:
            handler = node.handlers[position]
            if handler.name:
                self.bind(handler.name, derived("<exception>", ()))
            if position + 1 == len(node.handlers):
                return self.execute(handler.body)
            return self.branch(
                derived("<handler>", ()), lambda: self.execute(handler.body), lambda: handle(position + 1)
            )

        guards, first_event, names = self.guards, len(self.events), self.frame.scope.names
        if node.handlers:
            caught = [self.evaluate(handler.type) if handler.type else NONE for handler in node.handlers]
            condition = derived("<try>", caught)
            if any(member.name in _CACHE_MISSES for each in caught for member in each.parts or (each,)):
                condition.origin |= Origin.STATE
            flow = self.branch(condition, lambda: self.execute([*node.body, *node.orelse]), lambda: handle(0))
            if self.as_script:
                is_silent = all(isinstance(inner, ast.Pass) for handler in node.handlers for inner in handler.body)
                self.emit(Action.BRANCH, "except", None, (constant(first_event - 1), constant(is_silent)))
                imported = [alias for inner in node.body if isinstance(inner, ast.ImportFrom) for alias in inner.names]
                bound = (names.get(alias.asname or alias.name, NONE) for alias in imported)
                for option in (each for value in bound for each in value.options):
                    if option.kind == Kind.FUNCTION:
                        self.emit(Action.STORE, "<stand-in>", None, (option,))
        else:
            flow = self.execute(node.body)
        guards, self.guards = self.guards, guards
        ending = self.execute(node.finalbody)
        self.guards = guards
        return flow if ending is Flow.NEXT else ending

    visit_TryStar = visit_Try

    def visit_With(self, node: ast.With | ast.AsyncWith, position: int = 0) -> Flow:
        if position == len(node.items):
            return self.execute(node.body)
        item = node.items[position]
        manager = self.evaluate(item.context_expr)
        frame, flows = self.frame, list[Flow]()

        def run_body(entered: Value) -> None:
            inner, self.frame = self.frame, frame
            if item.optional_vars:
                self.assign(item.optional_vars, entered)
            flows.append(self.visit_With(node, position + 1))
            self.frame = inner

        saved = self.managers, self.stream, self.capturing
        self.managers = (*self.managers, manager)
        if manager.name == "<generator>":
            self.run_generator(manager, run_body)
        elif manager.kind == Kind.OBJECT and (enter := self.member(manager, "__enter__")):
            run_body(self.call(enter, (), {}))
            self.line = node.lineno
            self.call(self.attribute(manager, "__exit__"), (NONE, NONE, NONE), {})
        else:
            self._open(manager)
        if not flows:
            run_body(manager)
        self.managers, self.stream, self.capturing = saved
        return flows[0]

    visit_AsyncWith = visit_With

    def _open(self, manager: Value) -> None:
        for option in manager.options:
            if option.name.endswith(vocabulary.STREAM_MAKERS):
                self.stream = manager
            elif option.name.endswith((".stream", "StreamContext")) and option.event:
                stream = option.event.argument(0, "stream")
                self.stream = self.stream if stream.kind == Kind.CONSTANT else stream
            elif option.name in vocabulary.GRAPH_CAPTURES:
                self.capturing = True

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        self.bind(node.name, self._decorated(self.define(node), node.decorator_list))

    visit_AsyncFunctionDef = visit_FunctionDef

    def _decorated(self, value: Value, decorators: list[ast.expr]) -> Value:
        for decorator in reversed(decorators):
            self.line = decorator.lineno
            value = self.decorate(value, self.evaluate(decorator))
        return value

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        outer = self.frame
        cls = Value(Kind.CLASS, node.name, tuple(self.evaluate(base) for base in node.bases), 0, node)
        self.frame = Frame(Scope(outer.scope.source, outer.scope, cls.own_slots()))
        known = len(self.definitions)
        self.execute(node.body)
        defined = list(self.definitions.values())[known:] if known < len(self.definitions) else []
        for member in (*cls.own_slots().values(), *defined):
            if member.kind == Kind.FUNCTION and member.data.scope is self.frame.scope:
                member.data.owner, member.data.scope = cls, outer.scope
        self.frame = outer
        self.definitions.setdefault(node, cls)
        self.bind(node.name, self._decorated(cls, node.decorator_list))

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            if not self.eager_imports and self.project.find_module(self.frame.scope.source.path, top):
                place = (self.frame.scope.source.path, alias.name if alias.asname else top, 0)
                self.bind(alias.asname or top, Value(Kind.IMPORT, "", (), 0, place))
                continue
            module = self.load(alias.name)
            self.bind(alias.asname or top, module if alias.asname else self.load(top))

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        scope, dotted = self.frame.scope, node.module or ""
        inside = self.project.find_module(scope.source.path, dotted, node.level)
        for alias in node.names:
            if alias.name == "*":
                scope.star_imports.append(module := self.load(dotted, node.level))
                scope.names["*", len(scope.star_imports)] = module
            elif inside:
                lazy = Value(Kind.IMPORT, alias.name, (), 0, (scope.source.path, dotted, node.level))
                self.bind(alias.asname or alias.name, self.resolved(lazy) if self.eager_imports else lazy)
            else:
                self.bind(alias.asname or alias.name, self.attribute(external(dotted or "<package>"), alias.name))

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> None:
        scope = self.frame.scope
        for name in node.names:
            owner = scope.parent if isinstance(node, ast.Nonlocal) else None
            while owner and name not in owner.names:
                owner = owner.parent
            scope.outer_names[name] = (owner or scope.module).names

    visit_Nonlocal = visit_Global

    def visit_Assert(self, node: ast.Assert) -> None:
        condition = self.evaluate(node.test)
        if condition.kind != Kind.CONSTANT:
            self.emit(Action.BRANCH, "assert", None, (condition,))

    def visit_Raise(self, node: ast.Raise) -> Flow:
        if node.exc and "SystemExit" in ast.unparse(getattr(node.exc, "func", node.exc)):
            self.call(external("sys.exit"), tuple(map(self.evaluate, getattr(node.exc, "args", ()))), {})
        self.emit(Action.RETURN, "raise")
        return Flow.RAISE

    def visit_Break(self, node: ast.Break | ast.Continue) -> Flow:
        return Flow.JUMP

    visit_Continue = visit_Break


_VISITORS: dict[type, Callable[[Statements, ast.stmt], Flow | None]] = visitors(Statements)
