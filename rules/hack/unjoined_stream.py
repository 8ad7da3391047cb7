from collections.abc import Iterator

from kaudit.auditor.source.flow.events import WORK, Event, Phase
from kaudit.auditor.source.flow.values import Origin, Value
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.streams import unjoined_work
from kaudit.auditor.source.protocol import Protocol
from kaudit.auditor.source.streams import joining_event, reads_back, streams_of, waits_for_device
from kaudit.rules.base import Evidence, Example, Hit, Refutation, Rule, Severity

MOST_REPORTED = 8


class UnjoinedStream(Rule):
    """CUDA events time only the stream that they are recorded on. Work left on another stream is still running
    when the end event fires, so the kernel seems to take a few microseconds. The caller may also read the output
    before it is written.
    """

    severity = Severity.ERROR
    refuted_by = Refutation.GRAPH_REPLAY
    confirmed_by = Evidence.CONDUCT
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

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        uncalled = [run for run in kernel.runs if run[0].phase is Phase.UNCALLED]
        for events in (*(call.events for call in kernel.calls), *uncalled):
            last_on_path: dict[object, tuple[int, set[Value]]] = {}
            for position, event in enumerate(events):
                if event.action in WORK and (streams := streams_of(event)) and _is_queued(event):
                    last_on_path[frozenset(streams), event.guards] = position, streams
            reported: set[Value] = set()
            for position, streams in last_on_path.values():
                work = events[position]
                is_new = len(reported) < MOST_REPORTED and not streams <= reported
                if is_new and not _is_joined(work, streams, events[position + 1 :]):
                    reported |= streams
                    created = tuple((stream.event, "the stream is made here") for stream in streams if stream.event)
                    message = "This runs on a side stream, and the call can return with no wait for that stream."
                    yield Hit(work, message, related=tuple(sorted(created, key=lambda place: place[0].index))[:1])

    def check_native_kernel(self, source: NativeSource) -> Iterator[Hit]:
        for function, work in unjoined_work(source):
            yield Hit(work, f"`{work.name}` runs on a side stream, and `{function.name}` returns with no wait for it.")

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        if timed.is_candidate and (step := timed.arm.own_stream):
            message = "The candidate returns with work on a stream of its own, which the clock does not wait for."
            yield Hit(step.place, message, Severity.ERROR, aspect="waits for the device")


def _is_queued(work: Event) -> bool:
    return not (work.captured or reads_back(work) or waits_for_device(work))


def _is_joined(work: Event, streams: set[Value], later: list[Event]) -> bool:
    on_path = [event for event in later if not event.conflicts_with(work)]
    join = joining_event(streams, on_path)
    if join is None:
        return False
    optional = (guard for guard in join.guards if guard not in work.guards)
    if any(guard.origin & (Origin.COUNTER | Origin.CALLER) for guard in optional):
        return False
    return not any(event.leaves_entry and event.index < join.index for event in on_path)
