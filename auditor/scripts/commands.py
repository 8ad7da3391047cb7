"""The command that runs a benchmark script. There is no shell."""

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

USUAL_ENV = {
    "MPLBACKEND": "agg",
    # Otherwise every worker that compiles starts a Python of its own for each instruction set, to try it out.
    "TORCHINDUCTOR_VEC_ISA_OK": "1",
}


@dataclass(frozen=True)
class Command:
    path: str
    words: tuple[str, ...]
    """What follows `python`."""
    env: dict[str, str] = field(default_factory=dict)
    peers: tuple["Command", ...] = ()
    """The other commands that the user gave with it. One of them may time its other arm."""
    position: int = 0
    """Among those."""

    @property
    def stem(self) -> str:
        """What the names of its comparisons start with."""
        twins = [each for each in self.peers if each.path == self.path]
        stem = str(PurePosixPath(self.path).with_suffix(""))
        return f"{stem} [{self.difference(twins)}]" if twins else stem

    @property
    def line(self) -> tuple[str, ...]:
        """As a worker is given it."""
        return *self._assignments, *self.words

    @property
    def text(self) -> str:
        return shlex.join([*self._assignments, "python", *self.words])

    @property
    def _assignments(self) -> list[str]:
        return [f"{key}={value}" for key, value in self.env.items()]

    def difference(self, others: Sequence["Command"]) -> str:
        """The words that set it apart, such as `fused` from `--impl fused`."""
        own = [word for word in self.line if not all(word in other.line for other in others)]
        return " ".join(own or self.line)[:100]


def parse_command(text: str, root: Path, pythonpath: Sequence[str]) -> Command:
    """Raises ValueError with the cause."""
    words = shlex.split(text.replace("\\", "/"))
    env = {}
    words = words[1:] if words[:1] == ["env"] else words
    while words and re.match(r"\w+=", words[0]):
        key, _, env[key] = words.pop(0).partition("=")
    words = words[1:] if words and re.fullmatch(r"(.*/)?python[\d.]*", words[0]) else words
    words = words[1:] if words[:1] == ["-u"] else words
    if {"|", "&&", ";", ">", "||"} & set(words):
        raise ValueError("there is no shell; give one Python command")
    words = ["-m", *words] if words[:1] == ["pytest"] else words
    if words[:2] == ["-m", "pytest"]:
        if not (paths := [path for word in words[2:] if (path := word.partition("::")[0]).endswith(".py")]):
            raise ValueError("name the file of tests that pytest is to run")
    elif words[:1] == ["-m"] and len(words) > 1:
        stem = words[1].replace(".", "/")
        paths = [f"{folder}/{stem}{ending}" for folder in (".", *pythonpath) for ending in (".py", "/__main__.py")]
    elif words and words[0].endswith((".py", ".ipynb")):
        paths, words[0] = [words[0]], os.path.normpath(words[0])
    else:
        raise ValueError(
            "it must be a Python script, a notebook, `pytest FILE` or `python -m module`, with any arguments"
        )
    for path in paths:
        if not Path(path).is_absolute() and (file := (root / path).resolve()).is_relative_to(root) and file.is_file():
            return Command(os.path.normpath(path), tuple(words), env)
    raise ValueError(f"there is no {os.path.normpath(paths[0])} inside the audited folder")
