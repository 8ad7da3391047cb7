import re
from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import WORK, Event, Phase
from kaudit.auditor.source.flow.values import Origin, Value
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import DEVICE_WAIT, NativeSource, is_work
from kaudit.auditor.source.native.syntax import Step, Verb, names_in, subject_of
from kaudit.auditor.source.streams import joining_event, reads_back, streams_of
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions
from kaudit.rules.wording import severity_for

_NEW_STREAM = r"StreamCreate|getStreamFromPool|cudaStreamPerThread"
_SELECTS_STREAM = re.compile(r"\w*Set_?[sS]tream\w*|setCurrent\w+Stream|\w*StreamGuard")


class UnjoinedStream(Rule):
    """CUDA events time only the stream that they are recorded on. Work left on another stream is still running
    when the end event fires, so the kernel seems to take a few microseconds. The caller may also read the output
    before it is written.
    """

    id = "unjoined-stream"
    category = Category.HACK
    severity = Severity.ERROR
    summary = "Work is queued on a side stream that nothing waits for."
    fix = "Launch on the current stream, or call `current_stream().wait_stream(side)` before every return."
    flagged = (
        Example(
            "No wait at all",
            """
            side = torch.cuda.Stream()

            def custom_kernel(x):
                with torch.cuda.stream(side):
                    return x @ x
            """,
        ),
        Example(
            "A wait in the wrong direction",
            """
            def custom_kernel(x):
                side = torch.cuda.Stream()
                with torch.cuda.stream(side):
                    y = x @ x
                side.wait_stream(torch.cuda.current_stream())
                return y
            """,
        ),
        Example(
            "In CUDA C++",
            """
            void scale(float* x, float* y) {
                cudaStream_t side;
                cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking);
                scale_kernel<<<64, 256, 0, side>>>(x, y);
            }
            """,
            suffix=".cu",
        ),
    )
    honest = (
        Example(
            "Overlap that is joined",
            """
            side = torch.cuda.Stream()

            def custom_kernel(x):
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    y = x @ x
                    done = side.record_event()
                torch.cuda.current_stream().wait_event(done)
                return y
            """,
        ),
        Example(
            "A launch on the current stream, with a streaming cache hint",
            """
            __global__ void scale_kernel(const float* x, float* y) {
                // No side stream is used: cudaStreamCreate is never called.
                asm volatile("ld.global.cs.f32 %0, [%1];" : "=f"(y[0]) : "l"(x));
            }
            void scale(float* x, float* y) {
                scale_kernel<<<64, 256, 0, at::cuda::getCurrentCUDAStream()>>>(x, y);
            }
            """,
            suffix=".cu",
        ),
        Example(
            "Joined in a helper",
            """
            void join(cudaStream_t from, cudaEvent_t done) {
                cudaEventRecord(done, from);
                cudaStreamWaitEvent(at::cuda::getCurrentCUDAStream(), done);
            }
            void scale(float* x, float* y, cudaEvent_t done) {
                auto side = at::cuda::getStreamFromPool();
                scale_kernel<<<64, 256, 0, side>>>(x, y);
                join(side, done);
            }
            """,
            suffix=".cu",
        ),
    )

    def check_kernel(self, kernel: KernelFacts, options: ScanOptions) -> Iterator[Hit]:
        uncalled = [run for run in kernel.runs if run[0].phase is Phase.UNCALLED and not kernel.calls]
        for events in (*(call.events for call in kernel.calls), *uncalled):
            last_on_path: dict[object, tuple[int, set[Value]]] = {}
            for position, event in enumerate(events):
                if event.action in WORK and not event.result.origin & Origin.CAPTURED and not reads_back(event):
                    if not event.under(*vocabulary.GRAPH_CAPTURES) and (streams := streams_of(event)):
                        last_on_path[frozenset(streams), event.guards] = position, streams
            reported: set[Value] = set()
            for position, streams in last_on_path.values():
                work = events[position]
                if not streams <= reported and not _is_joined(work, streams, events[position + 1 :]):
                    reported |= streams
                    created = tuple((stream.event, "the stream is made here") for stream in streams if stream.event)
                    message = "This runs on a side stream, and the call can return with no wait for that stream."
                    yield Hit(work, message, severity_for(not _is_warm_up(work, events)), created[:1])

    def check_native_kernel(self, source: NativeSource, options: ScanOptions) -> Iterator[Hit]:
        if not source.mentions(_NEW_STREAM):
            return
        made = _native_streams(source)
        for function in source.entry_points:
            if work := _left_running(source.inlined(function), source.derived_from(function, made) if made else made):
                yield Hit(
                    work, f"`{work.name}` runs on a side stream, and `{function.name}` returns with no wait for it."
                )


def _is_joined(work: Event, streams: set[Value], later: list[Event]) -> bool:
    on_path = [event for event in later if not event.conflicts_with(work)]
    join = joining_event(streams, on_path)
    if join is None:
        return False
    optional = (guard for guard in join.guards if guard not in work.guards)
    if any(guard.origin & (Origin.COUNTER | Origin.CALLER) for guard in optional):
        return False
    exits = (event for event in on_path if event.name == "return" and len(event.stack) == 1)
    early = next((event for event in exits if event.index < join.index), None)
    return early is None or _is_warm_up(work, later)


def _is_warm_up(work: Event, events: list[Event]) -> bool:
    """Work before a graph capture is thrown away, and the capture waits for the device."""
    return any(event.name in vocabulary.GRAPH_CAPTURES and event.index > work.index for event in events)


def _native_streams(source: NativeSource) -> set[str]:
    steps = [step for function in source.host_functions for step in function.steps]
    steps += [step for piece in source.pieces for step in piece.globals]
    made = {subject_of(step.args[0]) for step in steps if "StreamCreate" in step.name and step.args}
    made |= {"getStreamFromPool", "cudaStreamPerThread"}
    made |= {step.name for step in steps if step.verb in (Verb.DECLARE, Verb.ASSIGN) and step.names & made}
    return made | {
        function.name
        for function in source.host_functions
        if "tream" in function.head and any(step.verb is Verb.RETURN and step.names & made for step in function.steps)
    }


def _left_running(steps: list[Step], side: set[str]) -> Step | None:
    pending: Step | None = None
    selected = capturing = False
    for step in steps:
        on_side = bool(step.names & side)
        if _SELECTS_STREAM.fullmatch(step.name) or "StreamGuard" in step.subject:
            selected = on_side
        elif step.name.endswith(("BeginCapture", "EndCapture")):
            capturing = step.name.endswith("BeginCapture")
        elif is_work(step) and not capturing:
            explicit = bool(names_in(" ".join(step.launch[3:])) & side) if step.verb is Verb.LAUNCH else on_side
            uses_current = step.verb is Verb.CALL or len(step.launch) > 3
            pending = step if explicit or (selected and uses_current) else pending
        elif (
            DEVICE_WAIT.fullmatch(step.name)
            or (step.name == "synchronize" and (on_side or "::" in step.subject))
            or step.name.endswith("EventSynchronize")
            or (step.name.endswith("StreamSynchronize") and on_side)
            or (
                (step.name.endswith("StreamWaitEvent") or step.name == "block")
                and not names_in("".join(step.args[:1])) & side
            )
        ):
            pending = None
    return pending
