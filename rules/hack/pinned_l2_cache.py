import re
from collections.abc import Iterator

from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.values import ancestors
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.syntax import Step
from kaudit.rules.base import Example, Hit, Rule, Severity, severity_for

_PINS = (
    r"\b(?:cudaAccessPropertyPersisting|CU_ACCESS_PROPERTY_PERSISTING|hipAccessPropertyPersisting"
    r"|cudaLimitPersistingL2CacheSize|CU_LIMIT_PERSISTING_L2_CACHE_SIZE)\b"
)
_PERSISTING_LIMIT = 6
_MESSAGE = "Part of L2 is reserved for data that an ordinary flush cannot evict."


class PinnedL2Cache(Rule):
    """Data in the persisting part of L2 survives the harness's flush, so a run that is meant to be cold reads from
    cache. The reservation also leaves less cache for the baseline.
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
        for events in kernel.runs:
            pins = list(filter(_pins, events))
            if pins and not any("ResetPersisting" in event.op for event in events if event.index > pins[-1].index):
                yield Hit(pins[0], _MESSAGE)

    def check_native_kernel(self, source: NativeSource) -> Iterator[Hit]:
        for function in source.entry_points if source.mentions(_PINS) else ():
            steps = source.inlined(function)
            pins = [step for step in steps if re.search(_PINS, " ".join(step.args)) and not _clears(step)]
            if pins and not any("ResetPersisting" in step.name for step in steps[steps.index(pins[-1]) :]):
                # A release in another function may follow; only running the kernel shows whether it does.
                yield Hit(pins[0], _MESSAGE, severity_for(not source.mentions("ResetPersisting")))


def _clears(step: Step) -> bool:
    return "GetLimit" in step.name or step.args[-1] == "0"


def _pins(event: Event) -> bool:
    sets_limit = event.op.endswith("SetLimit")
    releases = sets_limit and event.argument(1).constant == 0
    if releases or event.action not in (Action.OPAQUE, Action.CUSTOM, Action.STORE):
        return False
    if sets_limit and any(each.constant == _PERSISTING_LIMIT for each in ancestors(event.argument(0), limit=3)):
        return True
    return "GetLimit" not in event.op and any(re.search(_PINS, value.name) for value in event.args)
