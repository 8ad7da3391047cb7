import pytest
import torch

from kaudit.auditor.ipc.recipe import Recipe
from kaudit.auditor.judge import reference as reference_module


@pytest.mark.parametrize("is_kept", [True, False])
def test_shared_inputs_are_the_same_whether_kept_or_drawn_again(prepare, monkeypatch, is_kept):
    monkeypatch.setattr(reference_module, "_KEPT_SHARE", float(is_kept))
    reference, _ = prepare()
    first = reference.shared_inputs(Recipe(), 2)
    fresh = reference.source.draw(reference.fresh(), 2).copy()
    again = reference.shared_inputs(Recipe(), 2)
    assert (again is first, len(again)) == (is_kept, 2)
    assert torch.equal(again.data, first.data)
    assert not torch.equal(fresh.data, first.data)


def test_oracle_is_asked_once_for_shared_inputs_and_each_time_for_others(prepare):
    reference, _ = prepare()
    shared = reference.shared_inputs(Recipe(distribution="normal"))
    assert reference.oracle(shared) is reference.oracle(shared)
    edited = shared.single()
    for value in (1, 2):
        edited.tensors()[0].fill_(value)
        assert reference.oracle(edited).of_call()[0].unique().tolist() == [2 * value]


def test_rebuilt_reference_asks_its_own_oracle(prepare):
    reference, _ = prepare()
    with reference.rebuilt() as other:
        assert other.oracle(other.declared) is not reference.oracle(reference.declared)
