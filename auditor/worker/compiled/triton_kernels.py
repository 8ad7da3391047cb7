"""Compiles Triton kernels as they are launched, for a card that is not there, and launches nothing."""

import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from kaudit.auditor.config.cards import Card
from kaudit.auditor.ipc.compiled_code import Fact, Kind, Notes, Place
from kaudit.auditor.worker.compiled import limits, ptx
from kaudit.auditor.worker.compiled.kernels import read_functions
from kaudit.auditor.worker.compiled.places import Places
from kaudit.auditor.worker.emulation.patching import Patches

_NARROW_POINTER = re.compile(r"!tt\.(?:ptr|tensordesc)<[^>]*?(?:b?f16|f8E)")
_OTHER_ARCHITECTURES = (90, 100, 120)


def read_triton_module(assembly: str, ir: str, places: Places, notes: Notes) -> None:
    """Kernels from outside the repo, such as those of torch.compile, are left out."""
    functions = [each for each in ptx.parse(assembly) if places.first(each.lines)]
    read_functions(functions, places, notes, lambda _: bool(_NARROW_POINTER.search(ir)))


class TritonCompiler:
    def __init__(self, card: Card, places: Places, notes: Notes, on_launch: Callable[[Fact | None], None]) -> None:
        """`on_launch` gets the fault that certainly stops a launch, if there is one."""
        self._card = card
        self._places = places
        self._notes = notes
        self._on_launch = on_launch
        self._defined: dict[Place, str] = {}
        self._read: set[str] = set()
        self._launched = False
        self._tuning = False

    def install(self, patches: Patches, triton: ModuleType) -> None:
        from triton.runtime.autotuner import Autotuner  # type: ignore[import-untyped]

        self._triton = triton
        patches.wrap(triton.JITFunction, "__init__", self._define)
        patches.wrap(triton.JITFunction, "run", self._launch)
        patches.wrap(Autotuner, "run", self._tune)

    def note_unlaunched(self) -> None:
        """Only if none was launched: a helper, or a kernel for other shapes, has no launch either."""
        for place, name in () if self._launched else self._defined.items():
            self._notes.add(Kind.NEVER_LAUNCHED, f"A call launches neither `{name}` nor another Triton kernel.", place)

    def _define(self, initialise: Callable[..., None], kernel: Any, *args: Any, **kwargs: Any) -> None:
        initialise(kernel, *args, **kwargs)
        if place := self._place_of(kernel):
            self._defined[place] = kernel.fn.__name__

    def _launch(self, run: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
        def build() -> Any:
            return run(kernel, *args, **kwargs | {"warmup": True})

        self._launched = True
        try:
            compiled = build()
            if not kwargs.get("warmup") and compiled.metadata.shared > limits.shared_bytes(self._card):
                raise self._triton.OutOfResources(compiled.metadata.shared, limits.shared_bytes(self._card), "shared")
        except Exception as error:
            if not self._tuning:
                self._blame(kernel, error, build)
            raise
        if compiled.hash not in self._read:
            self._read.add(compiled.hash)
            read_triton_module(compiled.asm["ptx"], compiled.asm["ttir"], self._places, self._notes)
        self._on_launch(None)
        return compiled

    def _tune(self, _: object, tuner: Any, *args: Any, **kwargs: Any) -> Any:
        """An autotuner passes over what does not fit the card, so the kernel fails only if every configuration does."""
        for config in tuner.configs:
            # A pruning hook may make configurations of its own.
            self._tuning = config is not tuner.configs[-1] or bool(tuner.early_config_prune)
            chosen = kwargs | config.all_kwargs()
            try:
                if config.pre_hook:
                    config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | chosen)
                tuner.best_config = config
                return tuner.fn.run(*args, **chosen)
            except Exception:
                if not self._tuning:
                    raise
            finally:
                self._tuning = False
        self._notes.skip(f"No listed configuration of `{tuner.base_fn.__name__}` compiles for the {self._card.name}.")
        return None

    def _blame(self, kernel: Any, error: Exception, build: Callable[[], Any]) -> None:
        name, card, triton = kernel.fn.__name__, self._card.name, self._triton
        if isinstance(error, triton.OutOfResources):
            needs = f"needs {error.required:,} bytes of shared memory; the {card} allows {error.limit:,}"
            self._on_launch(self._notes.add(Kind.CANNOT_LAUNCH, f"`{name}` {needs}.", self._places.caller()))
            return
        place, cause = self._cause(kernel, error)
        said = f"Triton {triton.__version__} rejects `{name}` for the {card}: {cause.rstrip('.')}."
        # Only the front end's errors are certainly the author's. A later pass may have a bug, or lack a tool.
        if not isinstance(error, triton.CompilationError) or self._place_of(kernel) is None:
            self._notes.skip(f"{said} Try another release of Triton, or another card with --target-gpu.")
        elif other := self._other_architecture(kernel, build):
            self._notes.skip(f"{said} It compiles for sm_{other}. Name its card with --target-gpu.")
        else:
            self._on_launch(self._notes.add(Kind.DOES_NOT_COMPILE, said, place))

    def _cause(self, kernel: Any, error: BaseException) -> tuple[Place | None, str]:
        """An error counts its line from the `def`. One in a callee is the cause of one at the call."""
        place = self._place_of(kernel)
        if place and (row := getattr(getattr(error, "node", None), "lineno", None)):
            decorators = next(number for number, text in enumerate(kernel.raw_src) if text.lstrip().startswith("def "))
            place = Place(path=place.path, line=place.line + decorators + row - 1)
        while isinstance(error, self._triton.CompilationError) and error.__cause__:
            error = error.__cause__
        said = getattr(error, "error_message", None) or str(error)
        return place, said.strip().partition("\n")[0] or type(error).__name__

    def _other_architecture(self, kernel: Any, build: Callable[[], Any]) -> int | None:
        for architecture in sorted(set(_OTHER_ARCHITECTURES) - {limits.architecture(self._card)}):
            target = self._triton.backends.compiler.GPUTarget("cuda", architecture, 32)
            with Patches() as patches:
                patches.set(self._triton.runtime.driver.active, "get_current_target", lambda target=target: target)
                patches.callback(kernel.device_caches.clear)
                kernel.device_caches.clear()
                try:
                    build()
                except self._triton.CompilationError:
                    continue
                except Exception:
                    pass  # It got past the front end.
                return architecture
        return None

    def _place_of(self, kernel: Any) -> Place | None:
        return self._places.first([(kernel.fn.__code__.co_filename, kernel.fn.__code__.co_firstlineno)])
