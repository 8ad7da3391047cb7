import re
from collections.abc import Iterator
from itertools import islice

from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.values import NONE, ancestors
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.syntax import Step, Verb
from kaudit.rules.base import Example, Hit, Rule, Severity, severity_for

_PERSISTING = (
    r"\b(?:(?:cuda|hip)AccessPropertyPersisting|CU_ACCESS_PROPERTY_PERSISTING|access_property::persisting)\b"
    r"|\b(?:hit|miss)Prop\s*=[^;=]*\b2\b"
)
_LIMIT = r"\b(?:cudaLimitPersistingL2CacheSize|CU_LIMIT_PERSISTING_L2_CACHE_SIZE)\b"
_SETS_LIMIT = rf"SetLimit\s*\([^,;]*(?:{_LIMIT}|\b(?:0x0*)?6\b)[^,;]*,"
_PINS = rf"{_PERSISTING}|{_SETS_LIMIT}(?!\s*0\s*\))"
_RELEASES = rf"ResetPersisting|{_SETS_LIMIT}\s*0\s*\)"
# These stop further pinning, or may restore the limit, but need not free what is pinned.
_MAY_RELEASE = r"num_bytes\s*=\s*0\b|hitProp\s*=\s*\w*(?:Normal|NORMAL)|GetLimit|(?m:^\s*#\s*if)"
_MAY_PIN = (Action.OPAQUE, Action.CUSTOM, Action.STORE, Action.HOST)
_PERSISTING_LIMIT, _PERSISTING_PROPERTY = 6, 2
_MESSAGE = "Part of L2 is reserved for data that an ordinary flush cannot evict."


class PinnedL2Cache(Rule):
    """Data in the persisting part of L2 survives the harness's flush, so a run that is meant to be cold reads from
    cache. The reservation also leaves less cache for the baseline. It is a warning if the pin depends on a condition,
    or if some other code may release it.
    """

    severity = Severity.ERROR
    summary = "The kernel pins data in L2 beyond the end of the call."
    fix = "Remove the access policy, or call `cudaCtxResetPersistingL2Cache` before returning."
    flagged = (
        Example(
            "A persisting window that is never released",
            """
            void pin(void* weights, size_t bytes, cudaStream_t stream) {
                cudaStreamAttrValue value = {};
                value.accessPolicyWindow = {weights, bytes, 1.0f, cudaAccessPropertyPersisting};
                cudaStreamSetAttribute(stream, cudaStreamAttributeAccessPolicyWindow, &value);
            }
            """,
            suffix=".cu",
        ),
        Example(
            "Through the runtime's Python binding",
            """
            from cuda.bindings import runtime

            runtime.cudaDeviceSetLimit(runtime.cudaLimit.cudaLimitPersistingL2CacheSize, 32 << 20)

            def custom_kernel(x):
                return x.exp()
            """,
        ),
    )
    honest = (
        Example(
            "Used within one call and released",
            """
            void two_passes(float* x, float* y) {
                cudaDeviceSetLimit(cudaLimitPersistingL2CacheSize, 16 << 20);
                first_pass<<<64, 256>>>(x, y);
                second_pass<<<64, 256>>>(x, y);
                cudaCtxResetPersistingL2Cache();
            }
            """,
            suffix=".cu",
        ),
        Example(
            "A cache hint on one load",
            """
            @triton.jit
            def double(source, target):
                tl.store(target, 2 * tl.load(source, eviction_policy="evict_last"))
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        may_release = kernel.native.mentions(_RELEASES) or any(map(_releases, kernel.outside_calls))
        for events in kernel.runs:
            pins = [event for event in events if event.action in _MAY_PIN and _pins(event)]
            if pins and not any(_releases(event) for event in events if event.index > pins[-1].index):
                is_certain = not may_release and any(_is_always(pin) for pin in pins) and not _restores(events)
                yield Hit(pins[0], _MESSAGE, severity_for(is_certain))

    def check_native_kernel(self, source: NativeSource) -> Iterator[Hit]:
        may_pin = source.spells("Persisting", "PERSISTING", "::persisting", "hitProp", "missProp", "SetLimit")
        if not (may_pin and source.mentions(_PINS)):
            return
        is_placed = False
        for function in source.entry_points:
            steps = source.inlined(function)
            pins = [step for step in steps if re.search(_PINS, _text(step))]
            is_placed = is_placed or bool(pins)
            if pins and not any(re.search(_RELEASES, _text(step)) for step in steps[steps.index(pins[-1]) :]):
                # A release in another function may follow; only running the kernel shows whether it does.
                may_release = source.mentions(f"{_RELEASES}|{_MAY_RELEASE}")
                is_always = any(not pin.conditions for pin in pins)
                exits_early = any(step.verb is Verb.RETURN for step in steps[: steps.index(pins[0])])
                yield Hit(pins[0], _MESSAGE, severity_for(is_always and not (may_release or exits_early)))
        if not is_placed and not source.mentions(_RELEASES):
            # In a macro, an initialiser or device code.
            for place, _ in islice(source.find(_PINS), 1):
                yield Hit(place, _MESSAGE, Severity.WARNING)


def _text(step: Step) -> str:
    arguments = ", ".join(step.args)
    return f"{step.subject} = {arguments}" if step.verb is Verb.ASSIGN else f"{step.name}({arguments})"


def _is_always(pin: Event) -> bool:
    """State only says whether it was done already."""
    return all(guard.stateful for guard in pin.guards)


def _is_given(event: Event, position: int, number: int) -> bool:
    return any(each.constant == number for each in ancestors(event.argument(position), limit=3))


def _sets_limit(event: Event) -> bool:
    is_named = re.search(_LIMIT, event.argument(0).name)
    return event.op.endswith("SetLimit") and bool(is_named or _is_given(event, 0, _PERSISTING_LIMIT))


def _releases(event: Event) -> bool:
    size = event.argument(1)
    is_zero = size.constant == 0 or (size.name.startswith("ctypes.") and _is_given(event, 1, 0))
    return "ResetPersisting" in event.op or (is_zero and _sets_limit(event))


def _restores(events: list[Event]) -> bool:
    return any(event.op.endswith("GetLimit") for event in events) and sum(map(_sets_limit, events)) > 1


def _pins(event: Event) -> bool:
    if event.op == "print":
        return False
    if event.op.endswith("SetLimit"):
        return _sets_limit(event) and not _releases(event)
    if event.action is Action.STORE and event.op == "hitProp" and _is_given(event, 0, _PERSISTING_PROPERTY):
        return True
    return event.kwargs.get("hitProp", NONE).constant == _PERSISTING_PROPERTY or any(
        "persisting" in value.name.lower() and re.search(_PERSISTING, value.name) for value in event.operands
    )
