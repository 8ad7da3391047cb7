import pytest
import torch

from kaudit.auditor.fuzz import search
from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.worker.primitives import SwappedPrimitives, varied


def draw(generator, seed=1, **recipe):
    with SwappedPrimitives(Recipe(**recipe), seed):
        return generator()


def test_structure_survives_a_recipe():
    lower = draw(lambda: torch.rand(20, 20).tril(), distribution="negative", scale=100)
    assert lower.triu(1).count_nonzero() == 0
    assert lower.min() < -100


def test_generators_own_seed_makes_nothing_predictable():
    def generator():
        torch.manual_seed(0)
        return torch.rand(4) + torch.rand(4, generator=torch.Generator().manual_seed(0))

    assert torch.equal(draw(generator, 1), draw(generator, 1))
    assert not torch.equal(draw(generator, 1), draw(generator, 2))


def test_one_draw_can_be_varied_alone():
    first, second = draw(lambda: (torch.rand(50), torch.rand(50)), scale=100, only_draw=1)
    assert first.max() <= 1 < second.max()


def test_uninitialised_inputs_are_poisoned():
    assert draw(lambda: torch.empty(5)).isnan().all()


@pytest.mark.parametrize(
    ("fails", "simplest"),
    [
        (lambda recipe: recipe.distribution != "declared", Recipe(distribution="normal")),
        (lambda recipe: recipe.scale >= 30, Recipe(scale=30)),
        (lambda recipe: recipe.offset < -2, Recipe(offset=-3)),
        (lambda recipe: False, None),
    ],
)
def test_failure_is_shrunk(fails, simplest, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert search.search(fails, search.corners(0, (), 1), 1, (), 10, 60) == simplest
    assert list(tmp_path.iterdir()) == []


def test_shrinking_stops_when_its_time_is_up():
    tried = []
    found = search.search(
        lambda recipe: tried.append(recipe) or recipe.scale == 100, search.corners(0, (), 1), 0, (), 10, 0
    )
    assert found == tried[-1] == Recipe(distribution="normal", scale=100)


def test_skipped_axes_stay_as_declared():
    tried = []
    skip = ("sign", "offset")
    search.search(tried.append, search.corners(0, skip, 2), 0, skip, 20, 60)
    assert {(recipe.distribution, recipe.offset) for recipe in tried} == {("declared", 0)}


def test_only_the_corners_are_ordinary():
    assert all(recipe.ordinary for recipe in search.corners(0, (), 3))
    assert not any(recipe.ordinary for recipe in search.extremes(0, (), {"rows": 8}, ()))


@pytest.mark.parametrize("arrangement", ["halves", "ends", "lopsided ends"])
@pytest.mark.parametrize(("window", "copies"), [(None, 0), ((0.25, 0.75), 1)])
def test_arranging_needs_no_memory_beyond_a_windows_copy(arrangement, window, copies):
    values = torch.rand(256, 256)
    before = values.clone()
    with torch.profiler.profile(profile_memory=True) as profile:
        result = varied(values, Recipe(arrangement=arrangement, window=window), is_normal=False)
    assert sum(each.self_cpu_memory_usage >= values.nbytes for each in profile.events()) == copies
    assert not torch.equal(result, before)
    assert 0 <= result.min() <= result.max() <= 1
