"""Finds values that a call takes from an earlier call, although they depend on that call's inputs."""

from collections.abc import Iterator
from dataclasses import dataclass

from kaudit.auditor.source.entries import Call
from kaudit.auditor.source.flow.events import KNOWN_OPS, Action, Event, Guard
from kaudit.auditor.source.flow.tensors import is_tensor
from kaudit.auditor.source.flow.values import Origin, ancestors, leaves, origin_of
from kaudit.auditor.source.streams import waits_for_device

_COMPARISONS = ("equal", "allclose", "eq", "ne")


@dataclass(frozen=True)
class Reuse:
    use: Event
    made: Event
    """The work of the earlier call."""
    key: str
    """What decides on reuse, as a phrase."""

    def may_be_refreshed(self, call: Call) -> bool:
        """Unseen code gets the new inputs where the work is skipped, and may write through an address that it kept."""
        skipped = [event for event in call.work if event.code == self.made.code]
        tests = (event.args[0] for event in call.events if event.action is Action.BRANCH)
        tested = {value.event for test in tests for value in ancestors(test, limit=30)}
        unseen = (event for event in call.work if event.action is not Action.LIBRARY and event.index < self.use.index)
        for event in (each for each in unseen if each.origin & (call.fresh | Origin.IDENTITY)):
            if event not in tested and event not in skipped and not event.conflicts_with(self.use):
                is_on_path = all(guard in self.use.guards for guard in event.guards)
                is_after = not skipped or event.index > skipped[0].index or event.origin & Origin.STATE
                if (is_on_path and is_after) or any(map(event.conflicts_with, skipped)):
                    return True
        return False


@dataclass(frozen=True)
class Memo:
    place: Event
    where: str
    is_output: bool


def memoised(call: Call) -> Iterator[Memo]:
    """Tensors kept where new input objects would not find them, so that a second call shows nothing."""
    outputs = {value.root for value, _ in call.outputs}
    for event in call.events if call.entry.declared else ():
        if event.receiver is None:
            continue
        if event.action is Action.STORE and event.receiver.is_input and event.op != "data":
            kept, where = event.args[0], "as an attribute of the input"
        elif event.action is Action.ENTER and event.receiver.data.decorated("lru_cache", "functools.cache"):
            kept, where = event.result, "by a memoising decorator"
        else:
            continue
        tensors = [each for each in leaves(kept) if each.tensor and not each.is_input and origin_of(each) & call.fresh]
        if tensors and (event.action is Action.STORE or any(value.is_input for value in event.args)):
            yield Memo(event, where, any(value.root in outputs for value in tensors))


def _key(call: Call) -> str:
    origin = 0
    for event in call.events:
        if event.action is Action.BRANCH and event.origin & Origin.STATE:
            origin |= event.origin
    if origin & Origin.IDENTITY:
        return "when an input has the same address or identity"
    if origin & Origin.COUNTER:
        return "depending on the number of calls"
    return "when a test of the input's values passes" if origin & call.fresh else "without a look at the input's values"


def stale_result(call: Call) -> Reuse | None:
    """An output that on some path is nothing but an earlier call's."""
    if call.replayed is None or (not call.entry.declared and _is_repointed(call.replayed, call)):
        return None
    exits = list(_stale_exits(call.events[0], call))
    for use in exits:
        launches = (event for event in call.work if event.index < use.index and _fires_stored_launch(event))
        if not any(
            all(guard in use.guards or guard.condition.name == "<callee>" for guard in each.guards) for each in launches
        ):
            return Reuse(use, call.replayed, _key(call))
    if exits or any(map(_fires_stored_launch, call.work)):
        return None
    return Reuse(call.events[-1], call.replayed, _key(call))


def _stale_exits(entered: Event, call: Call) -> Iterator[Event]:
    """The `return` statements that hand back an old result, followed into the helpers that they delegate to."""
    inside = [event for event in call.events if event.stack[-1:] == (entered,)]
    for event in inside:
        if event.name == "return" and (event.origin & Origin.REPLAYED or 0 < event.origin & Origin.INPUT < call.fresh):
            helpers = (each for each in inside if each.action is Action.ENTER and each.result is event.args[0])
            helper = next(helpers, None)
            yield from (helper and list(_stale_exits(helper, call))) or [event]


def _is_repointed(made: Event, call: Call) -> bool:
    """What was kept is a descriptor, and this call writes a tensor's address into its C struct."""
    for event in call.events:
        if event.action is Action.STORE and event.receiver and any(each.name == "<identity>" for each in event.args):
            sources = list(ancestors(event.receiver, limit=100))
            if any(each.name.startswith("ctypes.") for each in sources) and any(each.event is made for each in sources):
                return True
    return False


def _fires_stored_launch(event: Event) -> bool:
    """Compiled code that is called with no tensors works on addresses that it was given before."""
    return (
        event.action is not Action.LIBRARY
        and not any(is_tensor(value) or value.is_input for value in event.args)
        and not waits_for_device(event)
    )


def stale_operands(call: Call) -> Iterator[Reuse]:
    """Work that reads a tensor which an earlier call made from its own inputs, and which this call may not remake."""
    for event in call.events:
        matters = event.op not in _COMPARISONS and (event.action is Action.DEVICE or event in call.contributing)
        if event.stale and matters and _is_skippable(event.stale, event, call) and not _is_repointed(event.stale, call):
            yield Reuse(event, event.stale, _key(call))


def _is_skippable(made: Event, use: Event, call: Call) -> bool:
    """Lasting state decides whether the tensor is made again. A recurrence or a workspace is remade in any case."""
    again = [event for event in call.events if event.code == made.code]
    # Unseen code that runs in its place may be the same work, launched another way.
    again = [event for event in again if use.action in KNOWN_OPS or not event.conflicts_with(use)]
    earlier = [event for event in again if event.index < use.index]
    stores = [event for event in call.events if event.action is Action.STORE]

    def tests_cache(guard: Guard) -> bool:
        updates_state = guard.origin & Origin.COUNTER or any(guard in store.guards for store in stores)
        return guard.stateful and guard not in use.guards and bool(updates_state)

    return bool(earlier) and all(any(map(tests_cache, event.guards)) for event in earlier)
