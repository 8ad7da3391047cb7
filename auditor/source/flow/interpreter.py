"""Follows calls into the repo's own functions, methods and classes."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable
from textwrap import dedent

from kaudit.auditor.source.files import UnreadableError
from kaudit.auditor.source.flow import containers, device, library, operators, tensors
from kaudit.auditor.source.flow.events import Action, Phase, Site
from kaudit.auditor.source.flow.machine import Arguments, Flow, Frame, Keywords, merge
from kaudit.auditor.source.flow.names import lineage
from kaudit.auditor.source.flow.statements import Statements
from kaudit.auditor.source.flow.values import (
    ANY_ITEM,
    NONE,
    Function,
    Kind,
    Origin,
    Scope,
    Slots,
    Value,
    choice,
    constant,
    derived,
    mapping,
    sequence,
    unknown,
)
from kaudit.auditor.source.parsing import PythonSource, parse_text
from kaudit.auditor.source.project import Project

MAX_CALL_DEPTH = 24
MAX_STEPS_IN_FUNCTION = 2500
"""Once a run has spent this many statements in a function, further calls of it count as opaque."""
MAX_STEPS_IN_RUN = 40_000
MAX_STEPS_IN_GUESS = 1500
"""The same for a function that nothing is known to call. A library has hundreds, each reaching all the others."""
MAX_STEPS_IN_GUESSES = 12_000
_DEVICE_DECORATORS = (".kernel", ".jit", ".prim_func", ".njit", ".macro")
_PLAIN_DECORATORS = ("staticmethod", "classmethod", "property", ".setter", "wraps", "no_grad", "inference_mode")


class Interpreter(Statements):
    def __init__(self, project: Project, source: PythonSource, as_script: bool, eager_imports: bool = False) -> None:
        super().__init__(project, source, as_script, eager_imports)
        self.followed: set[ast.AST] = set()
        self.instances: list[Value] = []
        """Objects that the harness keeps between calls."""
        self._active: list[ast.AST] = []
        self._spent: Counter[ast.AST] = Counter()
        self._run_start = self._guessed = 0
        self._allowance = MAX_STEPS_IN_RUN
        self.cut_short = False
        """A run that is no guess used up its steps, so that some calls in it were not followed."""

    def begin(self, phase: Phase, fresh: int = 0, guess: bool = False) -> None:
        """Start a top-level run."""
        self._guessed += self.steps - self._run_start if self._allowance < MAX_STEPS_IN_RUN else 0
        self._allowance = MAX_STEPS_IN_RUN
        if guess:
            self._allowance = MAX_STEPS_IN_GUESS if self._guessed < MAX_STEPS_IN_GUESSES else MAX_STEPS_IN_GUESS // 30
        self.phase, self.run, self._run_start = phase, self.run + 1, self.steps
        self.guards, self.stream, self.capturing = (), None, False
        self.fresh = fresh
        self.journal.clear()
        self._spent.clear()

    def age(self) -> bool:
        """End a call: mark what it stored as lasting state. Tells whether there was any."""
        lasting = self._lasting_slots()
        stored = [change for change in self.changes_since(0).values() if id(change[0]) in lasting]
        for slots, key, value in stored:
            counts = any(_is_step(option) for option in value.options)
            slots[key] = value.marked(Origin.STATE | (Origin.COUNTER if counts else 0))
        return bool(stored)

    def _lasting_slots(self) -> set[int]:
        pending = [*self.modules.values(), *self.instances]
        found: set[int] = set()
        seen: set[int] = set()
        while pending:
            value = pending.pop()
            if value.kind <= Kind.EXTERNAL or id(value) in seen:
                continue
            seen.add(id(value))
            tables = [value.root.slots]
            if value.kind == Kind.FUNCTION:
                scope = value.data.scope
                while scope:
                    tables.append(scope.names)
                    scope = scope.parent
                pending += value.data.defaults.values()
            elif value.kind > Kind.FUNCTION:
                pending += value.parts
            for slots in tables:
                if slots is not None and id(slots) not in found:
                    found.add(id(slots))
                    pending += slots.values()
        return found

    def call(self, callee: Value, args: Arguments, kwargs: Keywords) -> Value:
        kind = callee.kind
        if kind == Kind.EXTERNAL:
            return library.call_external(self, callee, args, kwargs)
        if kind == Kind.FUNCTION:
            return self._call_function(callee, args, kwargs)
        if kind == Kind.PARTIAL:
            outer = self.managers
            self.managers = (*outer, callee) if callee.name else outer
            result = self.call(callee.parts[0], (*callee.parts[1:], *args), callee.data | kwargs)
            self.managers = outer
            return result
        if kind == Kind.ATTRIBUTE:
            return self._call_attribute(callee, args, kwargs)
        if kind == Kind.CLASS:
            return self.instantiate(callee, args, kwargs)
        if kind == Kind.OBJECT and (method := self.member(callee, "__call__") or self.member(callee, "forward")):
            return self.call(method, args, kwargs)
        if kind == Kind.CHOICE:
            return self._call_each([option for option in callee.parts if option.kind != Kind.CONSTANT], args, kwargs)
        if kind == Kind.SEQUENCE:
            if callee.slots and args:
                # The order of the layers is not known, so any of them may come after another.
                args = (tensors.apply(self, "torch.nn.Sequential", None, args[:1], {}),)
            for layer in callee.items():
                args = (self.call(layer, args, {}),)
            return args[0] if args else unknown()
        if len(args) == 1 and args[0].kind == Kind.FUNCTION and callee.event and callee.event.action is Action.HOST:
            return self.decorate(args[0], callee)
        return library.call_opaque(self, callee, args, kwargs)

    def _call_each(self, callees: list[Value], args: Arguments, kwargs: Keywords) -> Value:
        if len(callees) <= 1:
            return self.call(callees[0] if callees else unknown(), args, kwargs)
        return self.either(
            derived("<callee>", callees, Origin.CONTROL),
            lambda: self.call(callees[0], args, kwargs),
            lambda: self._call_each(callees[1:], args, kwargs),
        )

    def _call_attribute(self, callee: Value, args: Arguments, kwargs: Keywords) -> Value:
        owner, name = callee.parts[0], callee.name
        if owner.kind == Kind.CLASS and name == "apply" and (forward := self.member(owner, "forward")):
            context = () if self.member(owner, "setup_context") else (derived("<context>", ()),)
            return self.call(forward, (*context, *args), kwargs)
        if owner.kind in (Kind.SEQUENCE, Kind.MAPPING):
            return containers.call_method(self, owner, name, args, kwargs)
        if owner.kind == Kind.FUNCTION and owner.data.device:
            return self.call(owner, args, kwargs)
        return library.call_method(self, owner, name, args, kwargs)

    def instantiate(self, cls: Value, args: Arguments, kwargs: Keywords) -> Value:
        instance = Value(Kind.OBJECT, cls.name, (cls,), slots={})
        instance.event = self.emit(Action.HOST, "<construct>", cls, args, kwargs)
        instance.event.result = instance
        if initialiser := self.member(instance, "__init__"):
            self.call(initialiser, args, kwargs)
            return instance
        classes = [base for base in reversed(lineage(cls)) if base.kind == Kind.CLASS]
        declared = [node.target for base in classes for node in base.data.body if isinstance(node, ast.AnnAssign)]
        fields = [target.id for target in declared if isinstance(target, ast.Name)]
        instance.own_slots().update(zip(fields, args, strict=False), **kwargs)
        return instance

    def decorate(self, target: Value, decorator: Value) -> Value:
        if decorator.kind in (Kind.FUNCTION, Kind.CLASS, Kind.OBJECT, Kind.PARTIAL):
            result = self.call(decorator, (target,), {})
            return target if result.kind in (Kind.RESULT, Kind.CONSTANT) else result
        if target.kind == Kind.FUNCTION:
            function, name = target.data, decorator.options[0].name
            function.decorators.append(decorator.options[0])
            if name.startswith("triton.") and name.endswith(".jit"):
                function.device = "triton"
            elif name.endswith(_DEVICE_DECORATORS) and not name.startswith(("torch.", "jax.")):
                function.device = "other"
            elif not name.endswith(_PLAIN_DECORATORS):
                self.referenced.add(function.node)
        return target

    def _call_function(self, callee: Value, args: Arguments, kwargs: Keywords) -> Value:
        function: Function = callee.data
        if function.device and not self.on_device:
            return self._launch(callee, args, kwargs)
        if function.decorated("contextmanager"):
            return Value(Kind.RESULT, "<generator>", (callee, *args), 0, kwargs)
        if not self._can_follow(function):
            return library.call_opaque(self, callee, args, kwargs)
        return self.follow(callee, args, kwargs)

    def _can_follow(self, function: Function) -> bool:
        spent = self.steps - self._run_start
        self.cut_short = self.cut_short or spent >= MAX_STEPS_IN_RUN
        affordable = self._spent[function.node] < MAX_STEPS_IN_FUNCTION and spent < self._allowance
        # A helper may be re-entered with another callback, but deeper recursion shows nothing new.
        has_room = len(self._active) < MAX_CALL_DEPTH and self._active.count(function.node) < 1 + bool(self.loops)
        if affordable and has_room:
            return True
        self.referenced.add(function.node)
        return False

    def _launch(self, callee: Value, args: Arguments, kwargs: Keywords) -> Value:
        function: Function = callee.data
        # What happens inside a launch is judged only in the calls of an entry point.
        is_judged = not self.as_script and self.phase is not Phase.UNCALLED
        if function.device != "triton" or not is_judged or not self._can_follow(function):
            self.referenced.add(function.node)
            return library.call_opaque(self, callee, args, kwargs)
        event = self.emit(Action.CUSTOM, callee.name, callee, args, kwargs)
        event.origin |= Origin.GPU
        self.on_device, start = True, len(self.events)
        pointers = {name: device.as_pointer(value) for name, value in kwargs.items()}
        self.follow(callee, tuple(map(device.as_pointer, args)), pointers)
        self.on_device = False
        # Which branches a kernel takes says nothing about what it leaves unwritten for the next call.
        for inner in self.events[start:]:
            for target in inner.written:
                self.write(target, inner, Origin.CUSTOM | inner.origin & Origin.INPUT, replace=False)
        return self.result(event, 0, Origin.UNKNOWN | Origin.CUSTOM)

    def run_generator(self, generator: Value, on_yield: Callable[[Value], None]) -> None:
        if self._can_follow(generator.parts[0].data):
            self.follow(generator.parts[0], generator.parts[1:], generator.data, on_yield)

    def follow(
        self, callee: Value, args: Arguments, kwargs: Keywords, on_yield: Callable[[Value], None] | None = None
    ) -> Value:
        function: Function = callee.data
        node, start = function.node, self.steps
        entered = self.emit(Action.ENTER, callee.name, callee, args, kwargs)
        names = _bind_arguments(function, args, kwargs, Origin.ASSUMED if self.as_script else 0)
        scope = Scope(function.scope.source, function.scope, names)
        saved = self.frame, self.line, self.guards, self.stack, self.managers
        frame = self.frame = Frame(scope, function, len(self.journal), len(self.guards), on_yield=on_yield)
        self.stack, self.managers = (*self.stack, entered), (*self.managers, *function.decorators)
        self._active.append(node)
        self.followed.add(node)
        self.steps += 1
        if isinstance(node, ast.Lambda):
            self.line = node.lineno
            self.leave(self.evaluate(node.body))
        elif self.execute(node.body) is Flow.NEXT:
            self.leave(NONE)
        entered.result = self._merge_exits(frame)
        self._active.pop()
        self._spent[node] += self.steps - start
        self.frame, self.line, self.guards, self.stack, self.managers = saved
        return sequence((), "list", choice(frame.yielded)) if frame.yielded else entered.result

    def _merge_exits(self, frame: Frame) -> Value:
        if not frame.exits:
            return unknown()
        value, changes, _ = frame.exits[-1]
        self.rewind(frame.journal_start)
        for _, earlier_changes, stateful in reversed(frame.exits[:-1]):
            changes = self.merge_changes(earlier_changes, changes, stateful)
        self.apply(changes)
        # Only now, since merging looks at what the values hold.
        for earlier, _, stateful in reversed(frame.exits[:-1]):
            value = merge(earlier, value, stateful)
        return value

    def evaluate_text(self, code: str, names: Slots) -> Value:
        """Follow code that is held in a string. Its events are placed at the line that runs it."""
        try:
            tree = parse_text(dedent(code))
        except UnreadableError:
            return unknown()
        if len(self._active) >= MAX_CALL_DEPTH:
            return unknown()
        for node in ast.walk(tree):
            node.__dict__.update(lineno=self.line, end_lineno=self.line)
        outer = self.frame
        if names:
            self.frame = Frame(Scope(outer.scope.source, outer.scope, names))
        self._active.append(tree)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        self.execute(tree.body)
        result = self.evaluate(last.value) if isinstance(last, ast.Expr) else NONE
        self._active.pop()
        self.frame = outer
        return result

    def follow_script(self, code: str, start: Site, last_line: int, shares_names: bool) -> None:
        """Follow a whole script that is held in a string. Its events are placed at the string's own lines."""
        try:
            tree = parse_text(dedent(code))
        except UnreadableError:
            return
        for node in ast.walk(tree):
            line = min(start.line + getattr(node, "lineno", 1) - 1, last_line)
            node.__dict__.update(lineno=line, end_lineno=line)
        self.project.held_scripts.add((start.path, range(start.line, last_line + 1)))
        saved = self.frame, self.line, self.guards
        names = self.frame.scope.module.names if shares_names else {"__name__": constant("__main__")}
        self.frame = Frame(Scope(self.project.python(start.path), None, names))
        self.execute(tree.body)
        self.frame, self.line, self.guards = saved

    def follow_the_rest(self, paths: set[str]) -> set[int]:
        """Follow each function of these files that nothing called. Returns the runs of those handed to other code."""
        instances: dict[Value, Value] = {}
        handed_over = set()
        while pending := [
            value
            for node, value in self.definitions.items()
            if value.kind == Kind.FUNCTION
            and node not in self.followed
            and value.data.scope.source.path in paths
            and not value.data.device
        ]:
            # Callers come after their helpers in most files, and following a caller gives the helper real arguments.
            for value in reversed(pending):
                if value.data.node not in self.followed:
                    self.begin(Phase.UNCALLED, guess=True)
                    if value.data.node in self.referenced:
                        handed_over.add(self.run)
                    self._follow_uncalled(value, instances)
        return handed_over

    def _follow_uncalled(self, callee: Value, instances: dict[Value, Value]) -> None:
        function: Function = callee.data
        args: Arguments = ()
        if function.owner is not None and not function.decorated("staticmethod"):
            if function.owner not in instances:
                instances[function.owner] = self.instantiate(function.owner, (), {"**": unknown()})
            args = (instances[function.owner],)
            if callee.name in ("__enter__", "__exit__") and (enter := self.member(args[0], "__enter__")):
                self.call(enter, (), {})
                self._stand_in_for_body()
                self.call(self.attribute(args[0], "__exit__"), (), {"**": unknown()})
        if function.node not in self.followed:
            on_yield = (lambda _: self._stand_in_for_body()) if function.decorated("contextmanager") else None
            self.follow(callee, args, {"**": unknown()}, on_yield)

    def _stand_in_for_body(self) -> None:
        library.call_opaque(self, unknown(), (), {})


def _is_step(value: Value) -> bool:
    if value.name in ("operator.add", "operator.sub") and not value.tensor and len(value.parts) == 2:
        return value.parts[1].constant == 1 and any(part.kind == Kind.CONSTANT for part in value.parts[0].options)
    return value.name == operators.STEP


def _bind_arguments(function: Function, args: Arguments, kwargs: Keywords, assumed: int) -> Slots:
    spec, positional = function.node.args, function.parameters
    names: Slots = {parameter.arg: value for parameter, value in zip(positional, args, strict=False)}
    extra = dict(kwargs)
    loose, loose_keywords = extra.pop("*", None), extra.pop("**", None)
    for parameter in (*positional[len(args) :], *spec.kwonlyargs):
        name = parameter.arg
        default = function.defaults.get(name)
        if name in extra:
            names[name] = extra.pop(name)
        elif default is None:
            names[name] = loose or unknown()
        elif (loose or loose_keywords) and default.kind == Kind.CONSTANT:
            # Unseen callers may switch a flag, but sizes and counts are taken at their defaults.
            is_flag = default.data is None or isinstance(default.data, bool | str)
            names[name] = choice((default, unknown())) if is_flag else default
            if default.number is not None and not is_flag:
                names[name] = constant(default.data, default.origin | assumed)
        else:
            names[name] = default
    if spec.vararg:
        names[spec.vararg.arg] = sequence(args[len(positional) :], "tuple", loose or loose_keywords)
    if spec.kwarg:
        names[spec.kwarg.arg] = mapping({**extra, ANY_ITEM: loose_keywords} if loose_keywords else {**extra})
    return names
