"""Drawing ahead, and keeping draws, save time and change no value."""

import pytest
import torch

from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.worker.inputs import InputMaker

REUSED = torch.empty(1 << 15)


def maker(generator=lambda: [torch.rand(1 << 15), torch.randn(128, 256)]):
    return InputMaker(generator, {}, "cpu", [], [], 0)


def drawn(source, recipe, count=1):
    into = torch.zeros(2 << 20, dtype=torch.uint8)
    assert len(source.draw(into, recipe, count)["calls"]) == count
    return into


@pytest.mark.parametrize("ahead", [1, 3, 4])
@pytest.mark.parametrize("expected_seed", [7, 8])
def test_calls_that_were_drawn_ahead_are_the_same(ahead, expected_seed):
    early, plain = (maker(lambda: [torch.rand(64), REUSED.normal_()]) for _ in range(2))
    steps = early.draw_ahead(Recipe(seed=expected_seed))
    for _ in range(ahead):
        next(steps)
    assert torch.equal(drawn(early, Recipe(seed=7), 3), drawn(plain, Recipe(seed=7), 3))


def test_fuzz_case_does_not_depend_on_those_before_it():
    used = maker()
    for fields in ({"scale": 100}, {"distribution": "heavy-tails"}, {"distribution": "negative"}, {"spikes": 3}):
        recipe = Recipe(seed=7, **fields)
        assert torch.equal(drawn(used, recipe), drawn(maker(), recipe))
