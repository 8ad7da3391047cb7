from collections.abc import Iterator

from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.timing import native_regions
from kaudit.auditor.source.protocol import Protocol
from kaudit.rules.base import Example, Fixed, Hit, Rule, Severity, severity_for


class TimerOnWrongStream(Rule):
    """An event marks a point in one stream. If the work runs on another, and nothing joins the two before the end
    event, the events fire back to back and the work is not timed.
    """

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
    transforms = ("waits:join_streams",)
    fixed = (
        Fixed(
            "The streams are forked and joined",
            """
             x, side = torch.randn(8192, 8192, device="cuda"), torch.cuda.Stream()
             start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
             start.record()
            +side.wait_stream(torch.cuda.current_stream())
             with torch.cuda.stream(side):
                 x @ x
            +torch.cuda.current_stream().wait_stream(side)
             end.record()
             torch.cuda.synchronize()
             print(start.elapsed_time(end))
            """,
        ),
    )

    def check_protocol(self, timed: Protocol) -> Iterator[Hit]:
        if step := timed.arm.other_stream:
            message = f"The end of the timer does not wait for the stream that runs {timed.arm.name}."
            severity = severity_for(step.certain and timed.may_be_candidate)
            yield Hit(step.place, message, severity, step.related, "waits for the device")

    def check_native_benchmark(self, source: NativeSource) -> Iterator[Hit]:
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
