"""Resolves names, attributes and imports."""

from __future__ import annotations

import builtins
import posixpath

from kaudit.auditor.source.files import UnreadableError
from kaudit.auditor.source.flow import tensors
from kaudit.auditor.source.flow.events import Action
from kaudit.auditor.source.flow.machine import Frame, Machine
from kaudit.auditor.source.flow.values import Kind, Origin, Scope, Value, choice, constant, mapping, origin_of, unknown

# A KernelBench candidate runs in its reference's namespace, so it may use these without importing them.
_INHERITED = {"torch": "torch", "nn": "torch.nn", "F": "torch.nn.functional", "__builtins__": "builtins"}
_EXTERNAL_ORIGINS = {
    "os.environ": Origin.ENVIRONMENT,
    "sys.modules": Origin.ENVIRONMENT,
    "sys.argv": Origin.CALLER,
    "sys.orig_argv": Origin.CALLER,
    "__main__.__file__": Origin.CALLER,
}
_FRAME_CONTENTS = ("f_locals", "f_globals", "f_builtins")
_PROFILER_TIMES = ("device_time", "device_time_total", "cuda_time", "cuda_time_total")
_BUILTINS = frozenset(dir(builtins))
MAX_IMPORT_DEPTH = 20


def external(name: str, origin: int = 0) -> Value:
    return Value(Kind.EXTERNAL, name, (), origin | _EXTERNAL_ORIGINS.get(name, 0))


def bound(function: Value, *arguments: Value) -> Value:
    return Value(Kind.PARTIAL, "", (function, *arguments), 0, {})


def lineage(cls: Value) -> list[Value]:
    """A class and its bases, nearest first. Bases from outside the repo are included."""
    found, pending = list[Value](), [cls]
    while pending and len(found) < 32:
        found.append(current := pending.pop(0))
        if current.kind == Kind.CLASS:
            pending[:0] = current.parts
    return found


class Names(Machine):
    import_depth = 0

    def look_up(self, name: str) -> Value:
        scope: Scope | None = self.frame.scope
        while scope is not None:
            value = scope.names.get(name)
            if value is not None:
                return self.resolved(value) if value.kind >= Kind.CHOICE else value
            module, scope = scope, scope.parent
        return self._from_star(module, name) or external(_INHERITED.get(name, name))

    def _from_star(self, module: Scope, name: str) -> Value | None:
        for source in reversed(module.star_imports):
            if source.kind == Kind.MODULE and name in source.own_slots():
                return self.resolved(source.own_slots()[name])
        outside = [source for source in module.star_imports if source.kind == Kind.EXTERNAL]
        if outside and name not in _BUILTINS and name not in _INHERITED:
            return external(f"{outside[-1].name}.{name}")
        return None

    def resolved(self, value: Value) -> Value:
        """Imports are followed only when used, so that a script does not pay for a whole library."""
        if value.kind == Kind.CHOICE and any(option.kind == Kind.IMPORT for option in value.parts):
            return choice(self.resolved(option) for option in value.parts)
        if value.kind != Kind.IMPORT:
            return value
        if not isinstance(value.data, Value):
            importer, dotted, level = value.data
            value.data = unknown()
            module = self.load(dotted, level, importer)
            value.data = self.attribute(module, value.name) if value.name else module
        return value.data if isinstance(value.data, Value) else unknown()

    def load(self, dotted: str, level: int = 0, importer: str | None = None) -> Value:
        path = self.project.find_module(importer or self.frame.scope.source.path, dotted, level)
        return self.module_at(path, dotted) if path else external(dotted or "<package>")

    def module_at(self, path: str, dotted: str) -> Value:
        if path in self.modules:
            return self.modules[path]
        module = self.modules[path] = Value(Kind.MODULE, dotted, data=path, slots={})
        if path.endswith("/"):
            return module
        try:
            source = self.project.python(path)
        except UnreadableError:
            source = None
        if source is None or self.import_depth >= MAX_IMPORT_DEPTH:
            self.modules[path] = external(dotted)
            return self.modules[path]
        scope = Scope(source, None, module.own_slots())
        is_main = self.as_script and source is self.source
        scope.names.update(__name__=constant("__main__" if is_main else dotted), __file__=unknown())
        saved = self.frame, self.line, self.guards, self.loops, self.managers, self.stack, self.journal
        # A module is loaded once, whichever branch first asks for it, so its changes are never undone.
        self.frame, self.guards, self.loops, self.managers, self.stack, self.journal = Frame(scope), (), (), (), (), []
        self.import_depth += 1
        try:
            self.execute(source.tree.body)
        finally:
            self.import_depth -= 1
            self.frame, self.line, self.guards, self.loops, self.managers, self.stack, self.journal = saved
        return module

    def attribute(self, owner: Value, name: str) -> Value:
        kind = owner.kind
        if kind == Kind.EXTERNAL:
            if name == "__dict__":
                return Value(Kind.ATTRIBUTE, name, (owner,))
            if owner.name == "__main__" and not name.startswith("__"):
                self.emit(Action.HOST, f"__main__.{name}")
            return external(name if owner.name == "builtins" else f"{owner.name}.{name}", owner.origin)
        if kind == Kind.CHOICE:
            options = [option for option in owner.parts if option.data is not None or option.kind != Kind.CONSTANT]
            if options and all(option.kind in (Kind.RESULT, Kind.ATTRIBUTE) for option in options):
                # One method call on the choice, so that an op sees that its operand may be stale.
                return self._opaque_attribute(choice(options), name)
            return choice(self.attribute(option, name) for option in options)
        if kind == Kind.MODULE:
            return self._module_attribute(owner, name)
        if kind in (Kind.OBJECT, Kind.CLASS, Kind.FUNCTION):
            if name == "__dict__":
                return mapping(owner.own_slots())
            if name == "__class__" and kind == Kind.OBJECT:
                return owner.parts[0]
            missing = Origin.UNKNOWN | (Origin.WEIGHT if kind == Kind.OBJECT else 0)
            return self.member(owner, name) or Value(Kind.ATTRIBUTE, name, (owner,), missing)
        if owner.name == "super" and len(owner.parts) == 2:
            cls, instance = owner.parts
            return self.member(instance, name, lineage(cls)[1:]) or Value(Kind.ATTRIBUTE, name, (owner,))
        return self._opaque_attribute(owner, name)

    def _opaque_attribute(self, owner: Value, name: str) -> Value:
        slots = owner.root.slots
        if slots and owner.kind != Kind.MAPPING and name in slots:
            return slots[name]
        if name in ("shape", "dtype", "device", "ndim", "is_cuda", "requires_grad", "nbytes"):
            return tensors.metadata(owner, name)
        if name.lower() == "l2_cache_size" and self.cache_bytes:
            return constant(self.cache_bytes)
        if name in _FRAME_CONTENTS:
            self.emit(Action.HOST, f".{name}", owner)
        if name == "_version":
            return tensors.identity(owner)
        if name in ("T", "mT", "data", "real") and owner.kind != Kind.CONSTANT:
            return tensors.view(owner, name)
        keep = Origin.CONTROL if owner.name == "<dtype>" else -1
        value = Value(Kind.ATTRIBUTE, name, (owner,), origin_of(owner) & keep)
        if name == "f_back":
            value.origin |= Origin.CALLER
        if name.endswith(_PROFILER_TIMES):
            value.origin |= Origin.TIME
        if name in ("weight", "bias") and value.origin & Origin.WEIGHT:
            value.tensor, value.dtype = True, owner.dtype
        return value

    def _module_attribute(self, module: Value, name: str) -> Value:
        slots = module.own_slots()
        value = slots.get(name)
        if value is not None and (value := self.resolved(value)).name != "<unknown>":
            return value
        path = module.data
        if path.endswith(("/", "__init__.py")):
            found = self.project.find_module(posixpath.join(posixpath.dirname(path), "_"), name, 1)
            if found:
                return self.module_at(found, f"{module.name}.{name}")
        for key, source in list(slots.items()):
            if isinstance(key, tuple) and source.kind == Kind.MODULE and name in source.own_slots():
                return self.resolved(source.own_slots()[name])
        return value or external(f"{module.name}.{name}")

    def member(self, owner: Value, name: str, classes: list[Value] | None = None) -> Value | None:
        """An attribute that the repo's code defines, with methods bound."""
        if classes is None:
            if owner.slots and name in owner.slots:
                return owner.slots[name]
            if owner.kind == Kind.FUNCTION:
                return None
            classes = lineage(owner.parts[0] if owner.kind == Kind.OBJECT else owner)
        for cls in classes:
            found = cls.own_slots().get(name) if cls.kind == Kind.CLASS else None
            if found is None:
                continue
            if found.kind != Kind.FUNCTION or found.data.decorated("staticmethod"):
                return found
            if found.data.decorated("classmethod"):
                return bound(found, classes[0])
            if owner.kind != Kind.OBJECT:
                return found
            return self.call(found, (owner,), {}) if found.data.decorated("property") else bound(found, owner)
        return None

    def set_attribute(self, owner: Value, name: str, value: Value) -> None:
        for option in owner.options:
            if option.kind == Kind.CONSTANT:
                continue
            prefix = option.name if option.kind == Kind.EXTERNAL else ""
            event = self.emit(Action.STORE, f"{prefix}.{name}", option, (value,))
            if name == "data" and (option.tensor or option.is_input):
                event.written = (option,)
                self.write(option, event, origin_of(value), replace=True)
            elif option.kind != Kind.EXTERNAL:
                self.put(option.own_slots(), name, value)

    def bind(self, name: str, value: Value) -> None:
        scope = self.frame.scope
        slots = scope.outer_names.get(name)
        if slots is not None:
            self.emit(Action.STORE, name, None, (value,))
        self.put(scope.names if slots is None else slots, name, value)
