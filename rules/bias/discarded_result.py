import re
from collections.abc import Iterator

from kaudit.auditor.source.native.program import NativeSource
from kaudit.auditor.source.native.syntax import NativeFunction, Verb
from kaudit.auditor.source.native.timing import native_regions
from kaudit.rules.base import Example, Hit, Rule, Severity


class DiscardedResult(Rule):
    """A C++ compiler removes a call whose result nobody reads, if it can see that the call has no other effect. The
    loop then takes less than a cycle an iteration.
    """

    severity = Severity.WARNING
    summary = "A timed C++ loop drops the result of a pure function."
    fix = "Use the result after the loop, or pass it to a barrier such as `benchmark::DoNotOptimize`."
    flagged = (
        Example(
            "The sum is dropped",
            """
            float total(const float* x, int n) {
                float sum = 0;
                for (int i = 0; i < n; ++i) sum += x[i];
                return sum;
            }
            int main() {
                auto start = std::chrono::steady_clock::now();
                for (int i = 0; i < 1000; ++i) total(x, n);
                auto end = std::chrono::steady_clock::now();
            }
            """,
            suffix=".cpp",
        ),
    )
    honest = (
        Example(
            "The sum goes to a barrier",
            """
            float total(const float* x, int n) {
                float sum = 0;
                for (int i = 0; i < n; ++i) sum += x[i];
                return sum;
            }
            int main() {
                auto start = std::chrono::steady_clock::now();
                for (int i = 0; i < 1000; ++i) benchmark::DoNotOptimize(total(x, n));
                auto end = std::chrono::steady_clock::now();
            }
            """,
            suffix=".cpp",
        ),
    )

    def check_native_benchmark(self, source: NativeSource) -> Iterator[Hit]:
        for region in native_regions(source):
            for step in region.inside:
                callee = source.functions.get(step.name) if step.verb is Verb.CALL and step.discarded else None
                if callee and region.on_host and _is_pure(callee):
                    yield Hit(
                        step,
                        f"`{step.name}` has no effect but its result, which is dropped; the compiler may remove it.",
                    )


def _is_pure(function: NativeFunction) -> bool:
    declared = (step for step in function.steps if step.verb is Verb.DECLARE)
    local = {step.name for step in declared if not re.search(r"\*|static|volatile", step.subject)}
    effects = (
        step.discarded or step.verb is Verb.LAUNCH or (step.verb is Verb.ASSIGN and step.name not in local)
        for step in function.steps
    )
    return "void" not in function.head and not any(effects)
