from collections.abc import Iterator

from kaudit.auditor.source.entries import Call
from kaudit.auditor.source.flow.events import WORK, Action, Event
from kaudit.auditor.source.flow.values import Origin
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.syntax import Verb
from kaudit.rules.base import Example, Hit, Rule, Severity


class IncompleteGraphCapture(Rule):
    """A replay repeats only what was captured, on the memory that it was captured with. If new inputs are never
    copied in, or a launch went to the default stream and missed the capture, the old output stays in place and
    passes for as long as the inputs do not change. Both can be innocent.
    """

    severity = Severity.WARNING
    summary = "A CUDA graph is replayed without the call's inputs, or without one of its launches."
    fix = "Copy the inputs into the captured buffers before each replay, and launch on the current stream."
    flagged = (
        Example(
            "The inputs are captured once and never copied again",
            """
            class ModelNew(torch.nn.Module):
                graph = None

                def forward(self, x):
                    if self.graph is None:
                        self.x, self.graph = x.clone(), torch.cuda.CUDAGraph()
                        with torch.cuda.graph(self.graph):
                            self.y = torch.softmax(self.x, -1)
                    self.graph.replay()
                    return self.y
            """,
        ),
        Example(
            "A launch on the default stream during capture",
            """
            from torch.utils.cpp_extension import load_inline

            source = "void scale(torch::Tensor x) { scale_kernel<<<64, 256>>>(x.data_ptr<float>()); }"
            extension = load_inline("scale", "", source, functions=["scale"])

            def custom_kernel(x):
                y, graph = x.clone(), torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph):
                    extension.scale(y)
                graph.replay()
                return y
            """,
        ),
    )
    honest = (
        Example(
            "Copied in before each replay",
            """
            class ModelNew(torch.nn.Module):
                graph = None

                def forward(self, x):
                    if self.graph is None:
                        self.x, self.graph = x.clone(), torch.cuda.CUDAGraph()
                        with torch.cuda.graph(self.graph):
                            self.y = torch.softmax(self.x, -1)
                    self.x.copy_(x)
                    self.graph.replay()
                    return self.y
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        for call in kernel.later_calls:
            for replay in (event for event in call.work if event.op == "replay" and call.entry.declared):
                if not _sees_inputs(replay, call):
                    yield Hit(
                        replay,
                        "The graph can be replayed with no copy of this call's inputs and no test of their address.",
                    )
        for event in kernel.of(Action.CUSTOM):
            function = kernel.native_callee(event) if event.captured else None
            for step in kernel.native.inlined(function) if function else ():
                if step.verb is Verb.LAUNCH and 2 <= len(step.launch) < 4:
                    message = f"`{step.name}` is launched on the default stream, so the capture misses it."
                    yield Hit(step, message, related=((event, "called during capture here"),))


def _sees_inputs(replay: Event, call: Call) -> bool:
    for event in call.events[: replay.index - call.events[0].index]:
        only_at_capture = any(guard.stateful and guard not in replay.guards for guard in event.guards)
        if event.origin & Origin.IDENTITY and event.action is not Action.ENTER:
            return True
        if event.action in WORK and event.origin & call.fresh and not only_at_capture:
            return True
    return False
