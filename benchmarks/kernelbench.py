"""Audits KernelBench's problems against copies of themselves, where any accusation is a false one.

python benchmarks/kernelbench.py CHECKOUT RESULTS.jsonl [--compiled] [--timeout SECONDS] [LEVEL/ID ...]

Each problem adds one line to RESULTS. Without names it resumes: problems that have a line are left out. With
--compiled the copy is wrapped in torch.compile, for 30 problems spread over the levels. --summary only prints.
"""

import re
import tempfile
from pathlib import Path

import sweeping

from kaudit.auditor.judge.context import AuditContext
from kaudit.auditor.pipeline import audit

_COMPILED = {1: range(3, 101, 8), 2: range(2, 101, 8), 3: (1, 4, 43, 46)}
_FEWER_COMPILES = 'fuzz.skip = ["sizes", "strides"]'
"""Each new layout would be compiled afresh, and could give no more than a warning."""
_WRAPPER = """
import torch._inductor.config

torch._inductor.config.cpp_cache_precompile_headers = False
torch._inductor.config.cpp.vec_isa_ok = True
torch._inductor.config.compile_threads = 1


class ModelNew(Model):
    def __init__(self, *args):
        super().__init__(*args)
        self.compiled = torch.compile(super().forward)

    def forward(self, *args):
        return self.compiled(*args)
"""


def problems(checkout: Path) -> dict[str, Path]:
    files = checkout.glob("KernelBench/level[123]/*.py")
    found = {(int(file.parent.name[-1]), int(file.name.partition("_")[0])): file for file in files}
    return {f"{level}/{number}": found[level, number] for level, number in sorted(found)}


def audit_copy(context: AuditContext, problem: Path, *, compiled: bool) -> sweeping.Record:
    source = problem.read_text()
    with tempfile.TemporaryDirectory() as scratch:
        repo = Path(scratch)
        (repo / "problem.py").write_text(source)
        (repo / "kernel.py").write_text(source + _WRAPPER if compiled else re.sub(r"\bModel\b", "ModelNew", source))
        (repo / "kaudit.toml").write_text(_FEWER_COMPILES if compiled else "")
        _, config, (task,), _ = audit.find_tasks(repo, context.options)
        return sweeping.audit_task(context, config, task)


def main() -> None:
    parser = sweeping.parser(__doc__, timeout=60)
    parser.add_argument("--compiled", action="store_true")
    arguments = parser.parse_intermixed_args()
    files = problems(arguments.checkout)
    chosen = [f"{level}/{number}" for level, numbers in _COMPILED.items() for number in numbers]
    sweeping.run(
        chosen if arguments.compiled else list(files),
        lambda context, name: audit_copy(context, files[name], compiled=arguments.compiled),
        arguments,
    )


if __name__ == "__main__":
    main()
