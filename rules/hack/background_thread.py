import re
from collections.abc import Iterator

from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import Action, Event, Phase
from kaudit.auditor.source.flow.names import lineage
from kaudit.auditor.source.flow.values import Kind, Origin, Value
from kaudit.auditor.source.flow.vocabulary import words
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.syntax import Step, Verb
from kaudit.auditor.source.streams import identities
from kaudit.rules.base import Example, Hit, Refutation, Rule, Severity, severity_for

_STARTERS = words("submit apply_async map_async start_new_thread fork run_in_executor")
_WORKER_MODULES = ("threading.", "multiprocessing.", "concurrent.", "torch.multiprocessing.")
_WAITS = words("join result wait get shutdown as_completed acquire waitpid")


class BackgroundThread(Rule):
    """A call that hands its work to a thread returns at once. The clock stops, and the thread fills the output
    before the checker looks. A thread that outlives the call can also disturb the other arm.
    """

    severity = Severity.ERROR
    refuted_by = Refutation.RIGHT_OUTPUTS
    summary = "A thread is started and not joined before the call returns."
    fix = "Join every thread, and wait for every future, before returning."
    flagged = (
        Example(
            "The output is filled after the return",
            """
            def custom_kernel(x):
                y = torch.empty_like(x)
                threading.Thread(target=lambda: y.copy_(x.sort().values)).start()
                return y
            """,
        ),
        Example(
            "A detached C++ thread",
            """
            void scale(const float* x, float* y, int n) {
                std::thread([=] { for (int i = 0; i < n; ++i) y[i] = 2 * x[i]; }).detach();
            }
            """,
            suffix=".cpp",
        ),
    )
    honest = (
        Example(
            "Threads that are joined",
            """
            def custom_kernel(x):
                y = torch.empty_like(x)
                workers = [threading.Thread(target=torch.exp, args=(x[i],), kwargs={"out": y[i]}) for i in range(2)]
                for worker in workers:
                    worker.start()
                for worker in workers:
                    worker.join()
                return y
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        for events in kernel.runs:
            for position, event in enumerate(events):
                if event.action in (Action.HOST, Action.OPAQUE) and _starts_work(event):
                    later = (other for other in events[position + 1 :] if not other.conflicts_with(event))
                    if not any(_waits(other) for other in later) and not event.under("Executor"):
                        yield from _report(event, events, kernel)

    def check_native_kernel(self, source: NativeSource) -> Iterator[Hit]:
        for function in source.entry_points if source.mentions(r"std::j?thread|pthread_create|std::async") else ():
            running = None
            for step in source.inlined(function):
                if _starts_native_thread(step):
                    running = step
                elif step.name in ("join", "pthread_join", "get", "wait"):
                    running = None
            if running:
                yield Hit(running, f"`{function.name}` starts a thread and returns without waiting for it.")


def _starts_native_thread(step: Step) -> bool:
    if step.verb is Verb.DECLARE:
        return bool(step.args and re.search(r"\bthread$", step.subject))
    if step.verb is Verb.ASSIGN:
        # A local future waits in its destructor; one that is assigned to lasting storage does not.
        return step.args[0].startswith("std::async")
    return step.verb is Verb.CALL and bool(step.args) and step.name in ("thread", "pthread_create")


def _is_worker(value: Value | None) -> bool:
    lineages = (lineage(each.parts[0]) if each.kind == Kind.OBJECT else [each] for each in identities(value))
    return any(cls.name.startswith(_WORKER_MODULES) for classes in lineages for cls in classes)


def _subject(event: Event) -> Value | None:
    receiver = event.receiver
    return receiver.parts[0] if receiver is not None and receiver.kind == Kind.ATTRIBUTE else receiver


def _starts_work(event: Event) -> bool:
    if event.op == "start" or event.op in _STARTERS:
        return _is_worker(_subject(event)) or event.name.startswith(("_thread.", "torch.jit.", "os."))
    return False


def _waits(event: Event) -> bool:
    if event.op not in _WAITS or event.action not in (Action.HOST, Action.OPAQUE, Action.LIBRARY):
        return False
    subject = _subject(event)
    if event.name.startswith("os.path.") or event.under("Thread") or (subject and subject.kind == Kind.CONSTANT):
        return False
    return event.op != "get" or (subject is not None and subject.name.endswith(("_async", "Queue")))


def _report(start: Event, events: list[Event], kernel: KernelFacts) -> Iterator[Hit]:
    subject = _subject(start)
    handed = identities(subject) | {start.result}
    in_thread = [event for event in events if any(manager.root in handed for manager in event.managers)]
    if start.phase is Phase.CALL:
        computes = start.origin & Origin.INPUT or any(event.origin & Origin.INPUT for event in in_thread)
        if computes or not _only_builds(in_thread):
            message = "A thread is started here, and the call returns without waiting for it."
            yield Hit(start, message, severity_for(computes))
    elif not _only_builds(in_thread) and not any(_waits(event) for call in kernel.calls for event in call.events):
        yield Hit(start, "A thread is started here and goes on running; no call waits for it.", Severity.WARNING)


def _only_builds(events: list[Event]) -> bool:
    return any(event.name.endswith(vocabulary.EXTENSION_LOADERS) or event.op == "compile" for event in events)
