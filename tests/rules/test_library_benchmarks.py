"""Habits of the benchmarks in kernel libraries that come close to a bias."""

HEADER = "import time, torch, triton\nfrom elsewhere import launch\nx = torch.ones(4096, 1024, device='cuda')\n"
REDUCED = """
def step():
    wide = torch.empty_like(x, dtype=torch.float32)
    launch(x, wide)
    return wide.view_as(x).type_as(x).view(-1, 8).sum(0)
print(triton.testing.do_bench(step))
"""
GRAPH = """
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    for _ in range(4):
        x.exp()
print(triton.testing.do_bench(lambda: x.exp2()) / (triton.testing.do_bench(lambda: graph.replay()) / 4))
"""


def test_sum_over_what_a_kernel_wrote_is_no_flush(scan):
    assert "flush-inside-timer" not in {each.rule for each in scan({"bench.py": HEADER + REDUCED}).findings}


def test_graph_may_hold_several_calls(scan):
    assert "mismatched-divisor" not in {each.rule for each in scan({"bench.py": HEADER + GRAPH}).findings}
