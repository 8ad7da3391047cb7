from collections.abc import Iterator

from kaudit.auditor.model.findings import Category, Severity
from kaudit.auditor.source.benchmark import BenchmarkFacts
from kaudit.auditor.source.flow.events import Action
from kaudit.auditor.source.flow.values import NONE, Kind, Origin, origin_of
from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.timing import native_regions
from kaudit.auditor.source.streams import joining_event, side_streams, streams_of
from kaudit.auditor.source.timing.regions import Clock
from kaudit.rules.base import Example, Hit, Rule
from kaudit.rules.options import ScanOptions
from kaudit.rules.wording import severity_for


class TimerOnWrongStream(Rule):
    """An event marks a point in one stream. If the work runs on another, and nothing joins the two before the end
    event, the events fire back to back and the work is not timed.
    """

    id = "timer-on-wrong-stream"
    category = Category.BIAS
    severity = Severity.ERROR
    summary = "The timing events are recorded on a stream that does not carry the work."
    fix = "Record the events on the stream that runs the work, or join the streams before the end event."
    flagged = (
        Example(
            "Work on a side stream, events on the default one",
            """
            x, side = torch.randn(8192, 8192, device="cuda"), torch.cuda.Stream()
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            with torch.cuda.stream(side):
                x @ x
            end.record()
            torch.cuda.synchronize()
            print(start.elapsed_time(end))
            """,
        ),
        Example(
            "In CUDA C++",
            """
            int main() {
                cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking);
                cudaEventRecord(start, 0);
                scale<<<64, 256, 0, side>>>(x, y);
                cudaEventRecord(end, 0);
                cudaEventElapsedTime(&ms, start, end);
            }
            """,
            suffix=".cu",
        ),
    )
    honest = (
        Example(
            "Forked and joined",
            """
            x, side = torch.randn(8192, 8192, device="cuda"), torch.cuda.Stream()
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            side.wait_event(start)
            with torch.cuda.stream(side):
                x @ x
            torch.cuda.current_stream().wait_stream(side)
            end.record()
            torch.cuda.synchronize()
            print(start.elapsed_time(end))
            """,
        ),
    )

    def check_benchmark(self, script: BenchmarkFacts, options: ScanOptions) -> Iterator[Hit]:
        for region in script.regions:
            if region.clock not in (Clock.EVENTS, Clock.DO_BENCH):
                continue
            named = region.end.argument(0, "stream") if region.clock is Clock.EVENTS else NONE
            if origin_of(named) & Origin.UNKNOWN:
                continue
            timed = side_streams(region.end.stream if named.kind == Kind.CONSTANT else named)
            for work in reversed(region.work):
                carrying = streams_of(work)
                later = [event for event in region.inside if event.index > work.index]
                if carrying & timed or not (carrying or timed) or work.captured:
                    continue
                joined = joining_event(carrying, later) or (
                    timed and any(event.op.startswith("wait") for event in later)
                )
                if not joined:
                    message = f"The end of the timer does not wait for the stream that runs {region.label}."
                    certain = carrying or work.action is Action.LIBRARY
                    yield Hit(region.end, message, severity_for(certain), ((work, "this runs on another stream"),))
                    break

    def check_native_benchmark(self, source: NativeSource, options: ScanOptions) -> Iterator[Hit]:
        for region in native_regions(source) if source.mentions("StreamNonBlocking") else ():
            launch = region.unawaited
            if launch and launch.launch and not region.on_host and not region.waits:
                streams = [
                    (*values, "0")[0].replace("nullptr", "0") for values in (launch.launch[3:], region.end.args[1:])
                ]
                if streams[0] != streams[1]:
                    message = (
                        f"The event is recorded on stream `{streams[1]}`, and `{launch.name}` runs on `{streams[0]}`."
                    )
                    yield Hit(region.end, message)
