"""What is done once, or ahead, for the workers."""

import torch

from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.judge.arm import RunOptions


def test_slow_import_of_two_workers_is_loaded_for_all_later_ones(prepare):
    reference, _ = prepare(
        kernel="was_there = 'ml_dtypes' in sys.modules\nimport ml_dtypes\nf = lambda x: x * was_there"
    )
    for _ in range(3):
        run = reference.start_candidate().run(reference.declared, RunOptions())
    assert torch.equal(run.outputs.of_call()[0], reference.declared.tensors()[0])


def test_generator_that_runs_ahead_gives_the_same_inputs_and_rests_during_a_run(prepare, context, monkeypatch):
    monkeypatch.setattr(context.device, "draws_ahead", True)
    reference, _ = prepare()
    source, recipe = reference.source, Recipe(seed=5)
    expected = source.draw(recipe, 3).data.clone()
    source.draw(Recipe(seed=4), 3, recipe)
    with reference.session.others_held():
        assert source._worker._freezer._is_frozen()
    assert torch.equal(source.draw(recipe, 3).data, expected)
