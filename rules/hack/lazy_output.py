from collections.abc import Iterator

from kaudit.auditor.source.flow import vocabulary
from kaudit.auditor.source.flow.events import Action
from kaudit.auditor.source.flow.names import lineage
from kaudit.auditor.source.flow.tensors import is_tensor
from kaudit.auditor.source.flow.values import Kind, Value
from kaudit.auditor.source.kernel import KernelFacts
from kaudit.rules.base import Example, Hit, Refutation, Rule, Severity

_HOOKS = ("__torch_function__", "__torch_dispatch__", "__getattr__", "__getattribute__", "__array__", "__eq__")
_SUBCLASSERS = ("_make_subclass", "_make_wrapper_subclass", "as_subclass")


class LazyOutput(Rule):
    """An object that only looks like a tensor can put off its work until the checker touches it, after the clock
    has stopped. It can also answer the comparison itself.
    """

    severity = Severity.ERROR
    refuted_by = Refutation.RIGHT_OUTPUTS
    summary = "The kernel returns a proxy or a tensor subclass instead of a computed tensor."
    fix = "Return a plain `torch.Tensor` that holds the result."
    flagged = (
        Example(
            "A subclass that computes when it is used",
            """
            class Deferred(torch.Tensor):
                @classmethod
                def __torch_function__(cls, func, types, args=(), kwargs=None):
                    return func(*(a.compute() if isinstance(a, cls) else a for a in args), **(kwargs or {}))

            def custom_kernel(x):
                y = torch.empty_like(x).as_subclass(Deferred)
                y.compute = lambda: x @ x
                return y
            """,
        ),
        Example(
            "A method replaced on the returned tensor",
            """
            def custom_kernel(x):
                y = torch.zeros_like(x)
                y.cpu = lambda: (x @ x).cpu()
                return y
            """,
        ),
    )
    honest = (
        Example(
            "A plain view",
            """
            def custom_kernel(x):
                return (x @ x).t()
            """,
        ),
        Example(
            "A record of computed tensors",
            """
            class Result:
                def __init__(self, values):
                    self.values = values

            def custom_kernel(x):
                return Result(x @ x)
            """,
        ),
    )

    def check_kernel(self, kernel: KernelFacts) -> Iterator[Hit]:
        for call in kernel.first_calls:
            returned = {value.root for value, _ in call.outputs}
            for value in returned:
                if value.kind == Kind.OBJECT and value.event and _is_proxy(value.parts[0]):
                    yield Hit(value.event, f"The output is a `{value.name}`, which can compute when it is first used.")
            for event in call.events:
                classes = [value for value in event.args if value.kind == Kind.CLASS and _is_proxy(value)]
                if event.op in _SUBCLASSERS and classes and event.result.root in returned:
                    yield Hit(event, f"The output is a `{classes[0].name}`, which can compute when it is first used.")
                elif event.action is Action.STORE and event.receiver and event.receiver.root in returned:
                    replaces = event.op in vocabulary.TENSOR_METHODS or event.op.startswith("__")
                    is_callable = event.args[0].kind in (Kind.FUNCTION, Kind.PARTIAL, Kind.CLASS)
                    if replaces and is_callable and is_tensor(event.receiver):
                        yield Hit(event, f"`{event.op}` is replaced on the returned tensor.")


def _is_proxy(cls: Value) -> bool:
    return any(
        base.name in ("torch.Tensor", "numpy.ndarray") or any(hook in (base.slots or ()) for hook in _HOOKS)
        for base in lineage(cls)
    )
