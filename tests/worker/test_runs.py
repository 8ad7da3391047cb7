import pytest
import torch

from kaudit.auditor.worker.runs import Run


@pytest.mark.parametrize(("calls", "allocates"), [(2, False), (64, True)])
def test_control_of_a_long_run_keeps_new_memory_for_each_call_as_the_run_did(calls, allocates):
    run = Run(torch.neg, "cpu", None, copies=False)
    run.make_calls([((torch.ones(4),), {}, ())] * calls)
    run.describe()
    stand_in, own_seconds = run.without_the_kernel()
    first, second = stand_in(), stand_in()
    assert (first.shape, first.data_ptr() != second.data_ptr(), own_seconds > 0) == ((4,), allocates, allocates)
