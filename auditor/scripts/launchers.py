"""Whether the repo's own way to launch a script makes every CUDA launch wait. Executes nothing."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from kaudit.auditor.tasks.files import read_module

BLOCKING = "CUDA_LAUNCH_BLOCKING"
_LAUNCHER = re.compile(r".*\.(sh|bash|slurm|sbatch|mk)|makefile|justfile|readme.*", re.IGNORECASE)
_SETS = re.compile(rf"""\b{BLOCKING}\s*[:?]?=\s*["']?(\w*)|\bunset\s.*\b{BLOCKING}\b""")
_LASTS = re.compile(r"\s*(export|unset)\s")


class Launchers:
    def __init__(self, files: Iterable[Path]) -> None:
        texts = (read_module(file) for file in files if _LAUNCHER.fullmatch(file.name) and not file.is_symlink())
        self._texts = [text.decode(errors="replace").replace("\\\n", " ") for text in texts]
        self.may_block = any(BLOCKING in text for text in self._texts)

    def env_for(self, script: str) -> dict[str, str]:
        """Every line that launches it must agree, since a tip for debugging is not how its times were taken."""
        name = re.escape(PurePosixPath(script).stem)
        launch = re.compile(rf"python\S*\s(.*[\s/])?{name}\.py\b|\s-m\s+([\w.]+\.)?{name}(\s|$)", re.IGNORECASE)
        values = {value for text in self._texts for value in _values(text, launch)}
        return {BLOCKING: "1"} if values == {"1"} else {}


def _values(text: str, launch: re.Pattern[str]) -> Iterator[str | None]:
    """The variable's value at each launch."""
    exported = None
    for line in text.splitlines():
        line = line[:1000].partition("#")[0]
        sets = _SETS.search(line)
        if sets and _LASTS.match(line):
            exported = sets[1]
        if launch.search(line):
            yield sets[1] if sets else exported
