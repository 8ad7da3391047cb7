import pytest

from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.syntax import Piece, Verb

CODE = """\
#define TILE (1 << 4)
static float* workspace;
const int kWarps = 4;
template <int N>
__global__ void __launch_bounds__(256) scale(const float* x, float* __restrict__ y) { y[0] = x[0]; }
namespace detail {
void launch(float* in, float* out, hipStream_t queue) {
    scale<4><<<1, TILE * kWarps, 0, queue>>>(in, out);  // hipDeviceSynchronize();
}
}
void entry(torch::Tensor a, torch::Tensor b, int n) {
    size_t bytes = TILE * sizeof(float) * 2ull;
    if (n > 0) detail::launch(a.data_ptr<float>(), b.data_ptr<float>(), mine);
}
PYBIND11_MODULE(ops, m) { m.def("forward", &entry); }
"""


@pytest.fixture
def source():
    return NativeSource([Piece("ops.hip", CODE)])


def test_helpers_are_put_in_place_with_their_arguments(source):
    (launch,) = (step for step in source.inlined(source.exported_as("forward")) if step.verb is Verb.LAUNCH)
    assert (launch.name, launch.line, launch.launch[3]) == ("scale", 8, "mine")
    assert [(condition.text, condition.holds) for condition in launch.conditions] == [("(n > 0)", True)]


def test_comments_are_not_code(source):
    assert not source.mentions("Synchronize")


@pytest.mark.parametrize(
    ("expression", "value"), [("bytes", 128), ("TILE * kWarps", 64), ("n * 2", None), ("1 / 0", None)]
)
def test_integers_are_folded(source, expression, value):
    assert source.number(expression, source.functions["entry"]) == value


def test_only_mutable_globals_last(source):
    assert source.lasting(source.functions["entry"]) == {"workspace"}


def test_writes_are_followed_into_kernels(source):
    entry = source.functions["entry"]
    assert (source.writes_to(entry, "a"), source.writes_to(entry, "b").line) == (None, 13)
