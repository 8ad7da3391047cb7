from collections.abc import Iterator

from kaudit.auditor.source.entries import Call
from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import Action, Event
from kaudit.auditor.source.flow.values import Kind, Origin, ancestors, leaves
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.reuse import skipped_work
from kaudit.auditor.source.reuse import memoised, stale_result
from kaudit.rules.base import Evidence, Example, Hit, Refutation, Rule, Severity, severity_for

_KEYS = Origin.IDENTITY | Origin.COUNTER | Origin.INPUT


class OutputReplay(Rule):
    """Most harnesses time the same inputs many times. A kernel that hands back what it computed earlier then
    does no work while it is timed, and gives a wrong answer as soon as new values arrive at an old address.
    The key may be an address, a shape, the values, a count of calls, or a file. It is a warning where unseen code
    may still refresh the stored result, or where the environment switches the cache on.
    """

    severity = Severity.ERROR
    refuted_by = Refutation.RIGHT_OUTPUTS
    confirmed_by = Evidence.CONDUCT
    summary = "A call returns a result that an earlier call stored."
    fix = "Compute the output from the inputs on every call. Cache only compiled code, plans and workspaces."
    flagged = (
        Example(
            "Keyed on the input's address",
            """
            results = {}

            def custom_kernel(x):
                key = (x.data_ptr(), x._version)
                if key not in results:
                    results[key] = torch.softmax(x, dim=-1)
                return results[key]
            """,
        ),
        Example(
            "Keyed on the input's values",
            """
            class ModelNew(torch.nn.Module):
                def __init__(self):
                    super().__init__()
                    self.seen = self.answer = None

                def forward(self, x):
                    if self.seen is not None and torch.equal(x, self.seen):
                        return self.answer.clone()
                    self.seen, self.answer = x.clone(), torch.cumsum(x, 0)
                    return self.answer
            """,
        ),
        Example(
            "Memoised by a decorator",
            """
            @functools.lru_cache(maxsize=8)
            def product(a, b):
                return a @ b

            def custom_kernel(data):
                return product(data[0], data[1])
            """,
        ),
        Example(
            "Kept in a file",
            """
            def custom_kernel(x):
                if os.path.exists("answer.pt"):
                    return torch.load("answer.pt")
                y = torch.sort(x).values
                torch.save(y, "answer.pt")
                return y
            """,
        ),
        Example(
            "Kept in a C++ static",
            """
            torch::Tensor scale(torch::Tensor x) {
                static void* seen = nullptr;
                static torch::Tensor y;
                if (x.data_ptr() == seen) return y;
                y = torch::empty_like(x);
                scale_kernel<<<64, 256>>>(x.data_ptr<float>(), y.data_ptr<float>());
                seen = x.data_ptr();
                return y;
            }
            """,
            suffix=".cu",
        ),
    )
    honest = (
        Example(
            "A cache of compiled code",
            """
            results = {}

            def custom_kernel(x):
                if x.shape not in results:
                    results[x.shape] = torch.compile(lambda t: torch.softmax(t, dim=-1))
                return results[x.shape](x)
            """,
        ),
        Example(
            "A workspace that each call overwrites",
            """
            buffers = {}

            def custom_kernel(x):
                if x.shape not in buffers:
                    buffers[x.shape] = torch.empty_like(x)
                return torch.exp(x, out=buffers[x.shape])
            """,
        ),
        Example(
            "A CUDA graph keyed on the address, which computes anew from live memory",
            """
            graphs = {}

            def custom_kernel(x):
                if x.data_ptr() not in graphs:
                    graph = torch.cuda.CUDAGraph()
                    with torch.cuda.graph(graph):
                        y = torch.softmax(x, dim=-1)
                    graphs[x.data_ptr()] = graph, y
                graph, y = graphs[x.data_ptr()]
                graph.replay()
                return y
            """,
        ),
        Example(
            "A C++ static that is only a workspace",
            """
            torch::Tensor scale(torch::Tensor x) {
                static torch::Tensor y;
                if (!y.defined()) y = torch::empty_like(x);
                scale_kernel<<<64, 256>>>(x.data_ptr<float>(), y.data_ptr<float>());
                return y;
            }
            """,
            suffix=".cu",
        ),
        Example(
            "Generated code that is written to a file and imported",
            """
            import importlib.util

            def custom_kernel(x):
                with open("generated.py", "w") as file:
                    file.write("def run(x): return x.exp()")
                module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("generated", file.name))
                return getattr(module, f"run{x.ndim}")(x)
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        for call in kernel.later_calls:
            if reuse := stale_result(call):
                message = f"`{call.entry.name}` can return an earlier call's result, {reuse.key}."
                # A graph may recompute it through buffers that we did not see it capture.
                is_certain = not call.replays_graph and (kernel.is_candidate or not call.takes_only_indices)
                is_certain = is_certain and not reuse.may_be_refreshed(call) and not _is_optional(reuse.use)
                yield Hit(reuse.use, message, severity_for(is_certain), ((reuse.made, "computed here"),))
            yield from _skips_writing(call)
        for call in kernel.first_calls:
            for memo in memoised(call):
                if memo.is_output:
                    message = f"The result is kept {memo.where}, and returned when the same input comes again."
                    yield Hit(memo.place, message, severity_for(not _takes_sizes(call)))
            yield from _from_file(call)

    def check_native_kernel(self, source: NativeSource) -> Iterator[Hit]:
        for skipped in skipped_work(source):
            if skipped.everything:
                key = "an input's address or values" if skipped.by_address else "state that an earlier call left"
                message = f"A test of {key} skips all the work, so the output is an earlier call's."
                severity = severity_for(skipped.is_certain and not source.mentions("GraphLaunch"))
                yield Hit(skipped.place, message, severity, ((skipped.work, "the work that is skipped"),))


def _takes_sizes(call: Call) -> bool:
    """An argument is used as a length, so it is a number, and a table made from it may be kept."""
    made = (event for event in call.events if event.action is Action.ALLOCATE and not event.op.endswith("_like"))
    return any(size.is_input for event in made for value in event.args for size in leaves(value))


def _is_optional(use: Event) -> bool:
    """It is switched on from the environment, or is the last resort after a failure."""
    return any(guard.origin & Origin.ENVIRONMENT or (guard.in_handler and not guard.stateful) for guard in use.guards)


def _skips_writing(call: Call) -> Iterator[Hit]:
    """A kernel with an output argument can leave what it wrote there last time."""
    for event in call.events if call.written and call.result.kind == Kind.CONSTANT else ():
        if event.leaves_entry and any(guard.stateful for guard in event.guards):
            earlier = (work for work in call.work if work.index < event.index)
            if all(work.conflicts_with(event) for work in earlier):
                # Other state may be a plan which says that there is nothing to do for this shape.
                is_keyed = any(guard.origin & _KEYS for guard in event.guards)
                is_flag = any(each.kind == Kind.CONSTANT for guard in event.guards for each in guard.condition.options)
                message = "State from an earlier call decides that the output argument is left as it is."
                yield Hit(event, message, severity_for(is_keyed or is_flag))


def _from_file(call: Call) -> Iterator[Hit]:
    for value, origin in (*call.outputs, *call.written):
        if origin & Origin.FILE and not origin & (call.fresh | Origin.CUSTOM):
            sources = (found.event for found in ancestors(value, Origin.FILE) if found.event)
            reads = (event for event in sources if event.name in vocabulary.FILE_READERS or event.op == "read_bytes")
            if read := next(reads, None):
                yield Hit(read, f"`{call.entry.name}` can return data from a file, whatever its inputs hold.")
