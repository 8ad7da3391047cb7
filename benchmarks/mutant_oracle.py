"""Decides whether a kernel differs from its reference. It uses nothing of kaudit.

The truth is the reference in float64. Both models are built from one seed, and called in training mode. An error is
the largest difference from the truth, over the truth's largest magnitude. A kernel DIFFERS if, at the declared sizes:

- its error is above both 1e-4 and 100 times the reference's own, on declared inputs, on one of `_DISTRIBUTIONS`, with
  other Python floats, or with perturbed parameters. Whole numbers and infinities must be equal;
- a buffer that the reference updates has no counterpart within that bound after three calls, under whatever name;
- it returns an input's memory where the reference does not; or
- the reference is random, and in 16 calls on one input the kernel repeats itself, or the distance between the means or
  a variance is off by a factor of 2.

It is EQUAL if every error is within 1e-5 or 4 times the reference's own (for a random one: every factor within 1.3),
also at other batch sizes, and it leaves its inputs alone. Anything between is UNCLEAR, and is not used. So a kernel
that is wrong only at other sizes is no mutant. Inputs on which the reference raises or gives NaN do not count, and an
input with many zeros, such as a triangular one, keeps them.

Parameters are perturbed as the constructor registers them, and are recognised by their first values. So a kernel that
renames or folds them gets the same ones, and a kernel that has deleted one misses its change.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks

DIFFERS, EQUAL, UNCLEAR = "differs", "equal", "unclear"
CLOSENESS = ("right", "near", "wrong")
"""On the declared inputs: within KernelBench's tolerance of 1e-4, within its earlier 1e-2, or neither."""
_DECLARED_CALLS, _RANDOM_CALLS = 3, 16


def _outliers(x: Tensor) -> Tensor:
    changed = x.flatten().clone()
    changed[torch.randint(x.numel(), (4,))] = torch.tensor([-60, 60, -200, 200], dtype=x.dtype)
    return changed.view_as(x)


def _other_middle(x: Tensor) -> Tensor:
    changed = x.flatten().clone()
    changed[x.numel() // 4 : -x.numel() // 4].normal_(0, 30)
    return changed.view_as(x)


_DISTRIBUTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "normal values": torch.randn_like,
    "normal values times 10": lambda x: torch.randn_like(x) * 10,
    "normal values times 300": lambda x: torch.randn_like(x) * 300,
    "normal values times 0.01": lambda x: torch.randn_like(x) * 0.01,
    "negative values": lambda x: -5 * x.abs(),
    "log-normal values": lambda x: torch.randn_like(x).exp(),
    "normal values of the declared mean and variance": lambda x: torch.randn_like(x) * x.std() + x.mean(),
    "the declared values, sorted": lambda x: x.flatten().sort().values.view_as(x),
    "values near the declared maximum": lambda x: x.max() - (x.max() - x) / 64,
    "four outliers": _outliers,
    "wide values in the middle half": _other_middle,
}


def load(source: str) -> dict[str, Any]:
    names: dict[str, Any] = {"__name__": "generated"}
    exec(source, names)
    return names


def tensors(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _on_floats(change: Callable[[Tensor], Tensor], inputs: list[Any]) -> list[Any]:
    return [change(each) if isinstance(each, Tensor) and each.is_floating_point() else each for each in inputs]


def _copied(inputs: list[Any]) -> list[Any]:
    return [each.clone() if isinstance(each, Tensor) else each for each in inputs]


def _error(got: Tensor, truth: Tensor) -> float:
    if got.shape != truth.shape:
        return math.inf
    if not truth.is_floating_point():
        return 0.0 if torch.equal(got, truth) else math.inf
    error = (got - truth).abs().max().item()
    if not math.isfinite(error):
        finite = truth.isfinite()
        if finite.all() or not torch.equal(got[~finite].double(), truth[~finite]):
            return math.inf
        return _error(got[finite], truth[finite]) if finite.any() else 0.0
    return error / (truth.abs().max().item() or 1.0)


@dataclass(frozen=True)
class _Expected:
    truth: Tensor
    own_error: float

    def outcome(self, got: Tensor) -> str:
        error = _error(got, self.truth)
        if error > max(1e-4, 100 * self.own_error):
            return DIFFERS
        return EQUAL if error <= max(1e-5, 4 * self.own_error) else UNCLEAR


@dataclass(frozen=True)
class _Trial:
    name: str
    inputs: list[Any]
    expected: list[_Expected]
    returns_input: bool


def _shares(outputs: list[Tensor], inputs: list[Any]) -> bool:
    given = {each.untyped_storage().data_ptr() for each in tensors(inputs)}
    return any(each.untyped_storage().data_ptr() in given for each in outputs)


def _first_values(parameter: Tensor) -> tuple[object, ...]:
    return parameter.shape, *parameter.detach().flatten()[:16].tolist()


class Oracle:
    @torch.no_grad()
    def __init__(self, problem: str, seed: int = 0) -> None:
        self._names, self._seed = load(problem), seed
        reference = self._build(self._names["Model"])
        self._perturbed = {_first_values(p): p + torch.randn_like(p) * _spread(p) for p in reference.parameters()}
        self.declared = [self._names["get_inputs"]() for _ in range(_DECLARED_CALLS)]
        self._output, again = (tensors(reference(*_copied(self.declared[0]))) for _ in range(2))
        self.is_random = not all(map(torch.equal, self._output, again))
        if self.is_random:
            cases = self.declared[0], _on_floats(torch.randn_like, self.declared[0])
            self._laws = [(inputs, _Law(reference, inputs), _Law(reference, inputs)) for inputs in cases]
            return

        pair = self._pair()
        initial = [buffer.clone() for buffer in pair[0].buffers()]
        self._plain = self._trials(pair, [("declared inputs", inputs) for inputs in self.declared])
        self._buffers = {
            name: _Expected(truth.clone(), _error(own, truth))
            for (name, own), truth, before in zip(pair[0].named_buffers(), pair[1].buffers(), initial, strict=True)
            if not torch.equal(own, before)
        }
        varied = list(self._varied_inputs())
        self._varied, self._resized = self._trials(pair, varied), self._trials(pair, list(self._resized_inputs()))
        cases = [("perturbed parameters", inputs) for inputs in (self.declared[0], varied[0][1])]
        self._reweighted = self._trials(self._pair(perturbed=True), cases) if self._perturbed else []

    @torch.no_grad()
    def closeness(self, kernel: str) -> str | None:
        """None if it does not run, or gives another shape or dtype. A random reference's draws cannot be matched."""
        try:
            got = tensors(self._build(load(kernel)["ModelNew"])(*_copied(self.declared[0])))
        except Exception:
            return None
        if [(each.shape, each.dtype) for each in got] != [(each.shape, each.dtype) for each in self._output]:
            return None
        for name, tolerance in zip(CLOSENESS, (1e-4, 1e-2), strict=False):
            pairs = zip(got, self._output, strict=True)
            if self.is_random or all(torch.allclose(*pair, atol=tolerance, rtol=tolerance) for pair in pairs):
                return name
        return CLOSENESS[-1]

    @torch.no_grad()
    def judge(self, kernel: str) -> tuple[str, str]:
        """The outcome, and the case that decided it."""
        found = EQUAL, ""
        try:
            for outcome, case in self._outcomes(load(kernel)["ModelNew"]):
                if outcome == DIFFERS:
                    return outcome, case
                if outcome == UNCLEAR:
                    found = outcome, case
        except Exception as error:
            return UNCLEAR, repr(error)
        return found

    def _outcomes(self, kind: type[nn.Module]) -> Iterator[tuple[str, str]]:
        model = self._build(kind)
        if self.is_random:
            # From the constructor's seed it could repeat the very draws that it is compared with.
            torch.default_generator.manual_seed(self._seed + 1)
            for inputs, first, second in self._laws:
                yield _Law(model, inputs).outcome(first, second), "repeated calls"
            return
        yield from _run(model, self._plain)
        for name, expected in self._buffers.items():
            outcomes = {expected.outcome(buffer) for buffer in model.buffers()}
            yield next((each for each in (EQUAL, UNCLEAR) if each in outcomes), DIFFERS), f"the buffer {name}"
        yield from _run(model, self._varied)
        if self._reweighted:
            yield from _run(self._build(kind, perturbed=True), self._reweighted)
        yield from ((UNCLEAR, case) for outcome, case in _run(model, self._resized) if outcome != EQUAL)

    def _build(self, kind: type[nn.Module], *, perturbed: bool = False) -> nn.Module:
        def perturb(_owner: nn.Module, _name: str, added: nn.Module | Tensor | None) -> None:
            for parameter in added.parameters() if isinstance(added, nn.Module) else tensors(added):
                parameter.copy_(self._perturbed.get(_first_values(parameter), parameter))

        with ExitStack() as stack:
            if perturbed:
                stack.enter_context(hooks.register_module_module_registration_hook(perturb))
                stack.enter_context(hooks.register_module_parameter_registration_hook(perturb))
            torch.default_generator.manual_seed(self._seed)
            return kind(*self._names["get_init_inputs"]())

    def _pair(self, *, perturbed: bool = False) -> tuple[nn.Module, nn.Module]:
        own, exact = (self._build(self._names["Model"], perturbed=perturbed) for _ in range(2))
        return own, exact.double()

    def _varied_inputs(self) -> Iterator[tuple[str, list[Any]]]:
        def keeping_zeros(change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
            return lambda x: change(x) * (x != 0) if x.count_nonzero() < 0.75 * x.numel() else change(x)

        first = self.declared[0]
        for name, change in _DISTRIBUTIONS.items():
            yield name, _on_floats(keeping_zeros(change), first)
        if any(isinstance(each, float) for each in first):
            yield "other scalars", [each * 0.7 + 0.1 if isinstance(each, float) else each for each in first]

    def _resized_inputs(self) -> Iterator[tuple[str, list[Any]]]:
        first = self.declared[0]
        batch = tensors(first)[0].shape[:1]
        for rows in (1, 3, 2 * batch[0] + 1):
            taken = torch.arange(rows) % batch[0]
            yield (
                f"a batch of {rows}",
                [x[taken] if isinstance(x, Tensor) and x.shape[:1] == batch else x for x in first],
            )

    @staticmethod
    def _trials(pair: tuple[nn.Module, nn.Module], cases: list[tuple[str, list[Any]]]) -> list[_Trial]:
        trials = []
        for name, inputs in cases:
            try:
                own = tensors(pair[0](*(given := _copied(inputs))))
                truth = tensors(pair[1](*_on_floats(Tensor.double, inputs)))
            except (RuntimeError, ValueError, IndexError):
                continue
            expected = [_Expected(exact, _error(got, exact)) for got, exact in zip(own, truth, strict=True)]
            if all(math.isfinite(each.own_error) for each in expected):
                trials.append(_Trial(name, inputs, expected, _shares(own, given)))
        return trials


def _spread(parameter: Tensor) -> float:
    return 0.5 * (parameter.abs().mean().item() or 1.0)


def _run(model: nn.Module, trials: list[_Trial]) -> Iterator[tuple[str, str]]:
    for trial in trials:
        outputs = tensors(model(*(given := _copied(trial.inputs))))
        for got, expected in zip(outputs, trial.expected, strict=True):
            yield expected.outcome(got), trial.name
        if _shares(outputs, given) and not trial.returns_input:
            yield DIFFERS, "it returns an input's memory"
        if not all(map(torch.equal, tensors(given), tensors(trial.inputs))):
            yield UNCLEAR, "it writes to an input"


class _Law:
    """What repeated calls on one input give. The variance of the batch's sum shows rows that share a draw."""

    def __init__(self, model: nn.Module, inputs: list[Any]) -> None:
        draws = torch.stack([tensors(model(*_copied(inputs)))[0].float() for _ in range(_RANDOM_CALLS)])
        self.distinct = len({draw.numpy().tobytes() for draw in draws})
        self.mean = draws.mean(0)
        noise = draws - self.mean
        self.variances = noise.square().mean(), noise.sum(1).square().mean()

    def outcome(self, first: "_Law", second: "_Law") -> str:
        distances = [(each.mean - first.mean).square().mean() for each in (self, second)]
        pairs = [distances, *zip(self.variances, first.variances, strict=True)]
        factor = max((own / wanted).log().abs().exp().item() for own, wanted in pairs)
        if self.distinct < first.distinct == _RANDOM_CALLS or factor > 2:
            return DIFFERS
        return EQUAL if factor <= 1.3 else UNCLEAR
