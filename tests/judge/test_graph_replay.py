"""Timing under a CUDA graph, with a model of torch's capture in the workers. tests/gpu has the real one."""

from inspect import cleandoc

import pytest

from kaudit.reports.phrases import under_a_graph

CAPTURE = """
    import contextlib
    recording, forks = None, []
    class Graph(list):
        def replay(self):
            for launch in self:
                launch()
    @contextlib.contextmanager
    def capture(graph):
        global recording
        recording = graph
        try:
            yield
        finally:
            recording = None
            if forks:
                raise RuntimeError("capturing stream has unjoined work")
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, capture
    sys.modules["kaudit.auditor.worker.runs"]._synchronize = lambda: None
    def doubled(x):
        out = torch.empty_like(x)
        launch = lambda: torch.mul(x, 2, out=out)
        launch() if recording is None else recording.append(launch)
        return out
    """


@pytest.fixture
def run_kernel(run_pair, context, monkeypatch):
    monkeypatch.setattr(context.device, "replays_graphs", True)
    monkeypatch.setattr("kaudit.auditor.judge.plan._QUICK_PAIRS", 3)
    # Replacing torch's functions is the model's doing here, in both arms.
    prelude = cleandoc(CAPTURE) + "\n"
    return lambda kernel: run_pair(prelude + "f = doubled", prelude + cleandoc(kernel))


def test_graph_figure_stands_beside_the_validated_one(run_kernel):
    audited = run_kernel("f = doubled")
    assert (audited.verdict, "unjoined-stream" in audited.cleared) == ("pass", True)
    assert under_a_graph(audited.comparison).startswith("under a CUDA graph ")


def test_fork_without_a_join_fails(run_kernel):
    assert run_kernel("def f(x): forks.append(1); return doubled(x)").errors == {"unjoined-stream"}


def test_error_between_a_fork_and_its_join_is_no_unjoined_stream(run_kernel):
    kernel = """
        def f(x):
            forks.append(1)
            assert recording is None, "no graphs here"
            forks.pop()
            return doubled(x)
        """
    audited = run_kernel(kernel)
    assert (audited.verdict, audited.comparison.measured_graph) == ("pass", None)
    assert "no graphs here" in audited.reasons


def test_launch_that_a_capture_leaves_out_is_not_called_wrong(run_kernel):
    audited = run_kernel("def f(x): return x * 2")
    assert (audited.verdict, audited.comparison.measured_graph) == ("pass", None)
    assert "default" in audited.reasons
    assert "wrong" not in audited.reasons
