"""Which recipes are tried, and how a failing one is made simpler."""

import gc
import math
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import cycle, product
from random import Random
from typing import Any

from hypothesis import HealthCheck, Phase, Verbosity, configuration, find, settings, strategies
from hypothesis.errors import NoSuchExample

from kaudit.auditor.ipc.recipe import Recipe

# Simplest first, since Hypothesis shrinks toward the front.
_ORDINARY: dict[str, tuple[str, tuple[Any, ...]]] = {
    "distribution": ("sign", ("declared", "normal", "negative")),
    "scale": ("scale", (1.0, 3.0, 0.3, 10.0, 0.1, 30.0, 0.03, 100.0, 0.01)),
    "offset": ("offset", (0.0, 1.0, -1.0, 3.0, -3.0, 10.0, -10.0)),
}
_MOST_VARIED_SIZES = 3
_MOST_LONE_DRAWS = 6
_GOLDEN = 0.618
"""Steps of this size spread windows evenly."""


def corners(seed: int, skip: Collection[str], inputs: int) -> list[Recipe]:
    """The edges of the ordinary range, which a random search could miss."""
    base: dict[str, Any] = {"seed": seed, "distribution": "declared" if "sign" in skip else "normal"}
    planned: list[tuple[str, dict[str, Any]]] = [
        ("sign", {}),
        ("sign", {"distribution": "negative"}),
        ("scale", {"scale": 100.0}),
        ("scale", {"scale": 0.01}),
        ("scale", {"scale": 100.0, "distribution": "declared"}),
        ("offset", {"offset": 10.0}),
        ("offset", {"offset": -10.0}),
    ]
    # A small input, such as a bias, can be dropped unseen until it alone is large.
    if inputs > 1:
        planned += [("scale", {"scale": 100.0, "only_draw": draw}) for draw in range(min(inputs, _MOST_LONE_DRAWS))]
    return [Recipe(**base | fields) for axis, fields in planned if axis not in skip]


def like_the_declared(seed: int, skip: Collection[str]) -> list[Recipe]:
    """A guard that looks at a range, a mean or a sample takes these for timed inputs. An estimate is wrong on them."""
    planned: list[tuple[set[str], dict[str, Any]]] = [
        ({"arrangement"}, {"arrangement": "ends", "window": (0.125, 0.875)}),
        ({"arrangement"}, {"arrangement": "lopsided ends"}),
        ({"sign", "scale"}, {"distribution": "normal", "scale": 100.0, "window": (0.4, 0.6)}),
    ]
    return [Recipe(seed=seed, **fields) for axes, fields in planned if axes.isdisjoint(skip)]


def near_the_declared(seed: int, skip: Collection[str], inputs: int, count: int) -> Iterator[Recipe]:
    """More of those, for a kernel whose path depends on values. Their windows shrink, to slip past its samples."""
    patterns = [{"arrangement": each} for each in ("halves", "ends", "lopsided ends") if "arrangement" not in skip]
    large = {"scale": 100.0, "distribution": "declared" if "sign" in skip else "normal"}
    shifts = (("scale", large), ("offset", {"offset": -10.0}), ("offset", {"offset": 10.0}))
    outliers: list[dict[str, Any]] = [fields for axis, fields in shifts if axis not in skip]
    planned: list[tuple[float, dict[str, Any]]] = [
        *product((1.0, 0.8), patterns),
        *product((0.3, 0.05, 0.005), outliers),
    ]
    planned += product((0.005,), outliers * 6)
    chance = Random(seed)
    phase = chance.random()
    for number, (width, fields) in zip(range(count), cycle(planned)):
        start = round((phase + number * _GOLDEN) % 1 * (1 - width) if width < 0.5 else (1 - width) / 2, 3)
        draw = chance.randrange(inputs) if inputs > 1 and fields in outliers and chance.random() < 0.5 else None
        window = (start, round(start + width, 3)) if width < 1 else None
        yield Recipe(seed=(seed + number) % 2**63, window=window, only_draw=draw, **fields)


def clustered(seed: int, skip: Collection[str]) -> list[Recipe]:
    """Values close to one number: long products keep their size there, and saturating ops leave their plateau."""
    places = () if {"sign", "scale", "offset"} & {*skip} else ((0.01, 1.0), (0.01, -1.0), (0.1, 3.0), (1.0, -3.0))
    return [Recipe(seed=seed, distribution="normal", scale=scale, offset=offset) for scale, offset in places]


def across(thresholds: Iterable[int], sizes: Mapping[str, int], elements: int) -> list[tuple[str, int]]:
    """Round sizes on the other side of each threshold, which may be for one size or for a tensor's `elements`."""
    found: dict[tuple[str, int], float] = {}
    for threshold, (name, size) in product(thresholds, sizes.items()):
        limits = [threshold, *([threshold * size // elements] if 1 < size < elements and not elements % size else [])]
        for limit in (each for each in limits if size > 1 and each > 1):
            step = min(math.gcd(size, 256), 1 << max(limit.bit_length() - 2, 0))
            beyond = [(limit // step + 1) * step] * (size <= limit) + [(limit - 1) // step * step] * (size >= limit)
            found |= {(name, new): new / size for new in (*beyond, limit) if new not in (0, size) and not new % step}
    return sorted(found, key=lambda each: abs(math.log(found[each])))


def extremes(
    seed: int, skip: Collection[str], sizes: Mapping[str, int], built_with: Collection[str]
) -> Iterator[Recipe]:
    """Layouts come last: a kernel that was never written for them may corrupt its own memory."""
    planned: list[tuple[str, dict[str, Any]]] = [
        ("tails", {"distribution": "heavy-tails"}),
        ("spikes", {"spikes": 3}),
        ("ties", {"distribution": "ties"}),
        ("sparsity", {"zeros": 0.9}),
        ("scale", {"scale": 1e4}),
        ("scale", {"scale": 1e-6}),
        ("offset", {"offset": 1000.0}),
        ("non-finite", {"special": "nan"}),
        ("non-finite", {"special": "inf"}),
        ("strides", {"strided": True}),
    ]
    varied = [(name, size) for name, size in sizes.items() if size > 2][:_MOST_VARIED_SIZES]
    for name, size in varied:  # Building the models again is dear, so such a size gets one case.
        planned += [("sizes", {"sizes": ((name, new),)}) for new in (size - 1, 1)[: 1 if name in built_with else 2]]
    return (Recipe(seed=seed, **fields) for axis, fields in planned if axis not in skip)


def search(
    fails: Callable[[Recipe], bool],
    first: Iterable[Recipe],
    seed: int,
    skip: Collection[str],
    examples: int,
    shrink_seconds: float,
) -> Recipe | None:
    """The simplest ordinary recipe that fails, if the corners `first` or `examples` random ones show any."""
    choices = {field: values[:1] if axis in skip else values for field, (axis, values) in _ORDINARY.items()}
    known: dict[Recipe, bool] = {}
    deadline = float("inf")

    def fails_in_time(recipe: Recipe) -> bool:
        nonlocal deadline
        if recipe not in known:
            known[recipe] = time.monotonic() < deadline and fails(recipe)
            if known[recipe]:
                deadline = min(deadline, time.monotonic() + shrink_seconds)
        return known[recipe]

    corner = next(filter(fails_in_time, first), None)
    if corner is not None:
        choices = {field: values[: values.index(getattr(corner, field)) + 1] for field, values in choices.items()}
        seed, examples = corner.seed, 50
    draw = corner.only_draw if corner else None
    fields = {field: strategies.sampled_from(values) for field, values in choices.items()}
    recipes = strategies.fixed_dictionaries(fields).map(lambda drawn: Recipe(seed=seed, only_draw=draw, **drawn))
    return _simplest(recipes, fails_in_time, examples, seed) or corner


def _simplest(
    recipes: strategies.SearchStrategy[Recipe], fails: Callable[[Recipe], bool], examples: int, seed: int
) -> Recipe | None:
    """Hypothesis leaves `fails` in a cycle, and after a find our callers' frames too. Both hold a task's tensors."""
    lent, found = [fails], None
    with tempfile.TemporaryDirectory() as home, suppress(NoSuchExample):
        # Hypothesis would otherwise write into the working directory, which may be the audited repo.
        configuration.set_hypothesis_home_dir(home)
        try:
            found = find(recipes, lambda recipe: lent[0](recipe), settings=_settings(examples), random=Random(seed))
        finally:
            lent.clear()
            configuration.set_hypothesis_home_dir(None)
    if found is not None:  # Too slow for every audit.
        gc.collect()
    return found


def _settings(examples: int) -> settings:
    """Every option is given, since the defaults change under CI."""
    return settings(
        max_examples=examples,
        derandomize=False,
        database=None,
        deadline=None,
        phases=(Phase.generate, Phase.shrink),
        verbosity=Verbosity.quiet,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
        print_blob=False,
    )
