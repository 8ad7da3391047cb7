"""Reads a git repo without running anything that its config or attributes name.

Only plumbing that applies no filter, diff driver or hook is used. So the working tree is compared here, not by git.
"""

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kaudit.auditor.errors import UsageError
from kaudit.auditor.tasks.files import repo_files

_LINK, _SUBMODULE, _EXECUTABLE = "120000", "160000", "100755"
_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\noid sha256:([0-9a-f]{64})\n")
_LARGEST_POINTER = 1024
_LARGEST_TEXT = 8 << 20
_CURE_FOR_SHALLOW = (
    "Run `git fetch --unshallow`, or clone in full: `fetch-depth: 0` for actions/checkout, `GIT_DEPTH: 0` on GitLab."
)


class Blob(NamedTuple):
    mode: str
    id: str


@dataclass(frozen=True)
class WorkingTree:
    changed: frozenset[str]
    added: frozenset[str]
    unversioned: tuple[str, ...]
    """Files that no revision holds and the change did not bring: ignored ones, and those of unchanged submodules."""


class Git:
    """Paths are relative to `folder`, which may lie deep inside the repo."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        if not shutil.which("git"):
            raise UsageError("--base needs git, which is not installed")
        self.top = Path(self._ask("rev-parse", "--show-toplevel")).resolve()

    def base_commits(self, ref: str) -> tuple[str, str]:
        """The commit that `ref` names, and the one where the checked-out branch left it."""
        tip = self._ask("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}", may_fail=True)
        fork = tip and self._ask("merge-base", tip, "HEAD", may_fail=True)
        if fork:
            return tip, fork
        if self._ask("rev-parse", "--is-shallow-repository") == "true":
            lacks = "the commit where this branch left it" if tip else "that revision"
            raise UsageError(f"--base {ref}: this is a shallow clone, and lacks {lacks}. {_CURE_FOR_SHALLOW}")
        if tip:
            raise UsageError(f"--base {ref}: it shares no history with the checked-out commit")
        cure = "Fetch it; in CI a branch is usually named with its remote, as in origin/main."
        raise UsageError(f"--base {ref}: no such revision. {cure}")

    def files_at(self, commit: str) -> dict[str, Blob]:
        files = {}
        for record in self._records("ls-tree", "-r", "-z", commit):
            head, _, path = record.partition("\t")
            mode, _, object_id = head.split()
            if {"", "..", ".git"}.isdisjoint(path.split("/")):
                files[path] = Blob(mode, object_id)
        return files

    def read(self, commit: str, file: Path) -> bytes | None:
        """A file anywhere in the repo, or None if that commit lacks it."""
        name = f"{commit}:{file.relative_to(self.top).as_posix()}"
        object_id = self._ask("rev-parse", "--verify", "--quiet", name, may_fail=True)
        return self._run("cat-file", "blob", object_id) if object_id else None

    def working_tree(self, fork: Mapping[str, Blob], skip: Collection[Path]) -> WorkingTree:
        """How the files on disk differ from `fork`, committed or not."""
        index = {}
        for record in self._records("ls-files", "--stage", "-z"):
            head, _, path = record.partition("\t")
            index[path] = Blob(*head.split()[:2])
        on_disk = {file.relative_to(self._folder).as_posix() for file in repo_files(self._folder, skip)}
        untracked = set(self._records("ls-files", "--others", "--exclude-standard", "-z"))
        nested = {path for path in untracked if path.endswith("/")}
        nested |= {f"{path}/" for path, blob in index.items() if blob.mode == _SUBMODULE and blob != fork.get(path)}
        brought = {path for path in on_disk if path in untracked or path.startswith(tuple(nested))}
        added = (brought | {path for path in index if os.path.lexists(self._folder / path)}) - fork.keys()
        edited = {
            path
            for path, blob in fork.items()
            if not (index.get(path) == blob if blob.mode == _SUBMODULE else self._holds(path, blob))
        }
        return WorkingTree(frozenset(added | edited), frozenset(added), tuple(sorted(on_disk - added - fork.keys())))

    def write_files(self, files: Mapping[str, Blob], destination: Path) -> None:
        # Links come last, so that nothing is written through one.
        paths = sorted((path for path in files if files[path].mode != _SUBMODULE), key=lambda p: files[p].mode == _LINK)
        for path, content in zip(paths, self._contents([files[path].id for path in paths]), strict=True):
            file = destination / path
            file.parent.mkdir(parents=True, exist_ok=True)
            if files[path].mode == _LINK:
                file.symlink_to(os.fsdecode(content))
                continue
            if self._is_content_of(content, path):
                shutil.copyfile(self._folder / path, file)
            else:
                file.write_bytes(content)
            file.chmod(0o755 if files[path].mode == _EXECUTABLE else 0o644)

    def _holds(self, path: str, blob: Blob) -> bool:
        """Whether the file on disk is that blob, allowing for what a checkout does: CRLF, and Git LFS."""
        file = self._folder / path
        with suppress(OSError):
            if file.is_symlink():
                return blob.mode == _LINK and _id_of(os.fsencode(file.readlink()), blob) == blob.id
            if not file.is_file():
                return False
            size = file.stat().st_size
            with file.open("rb") as opened:
                if hashlib.file_digest(opened, lambda: _blob_hash(size, blob)).hexdigest() == blob.id:
                    return True
            if size <= _LARGEST_TEXT and _id_of(file.read_bytes().replace(b"\r\n", b"\n"), blob) == blob.id:
                return True
            is_small = int(self._ask("cat-file", "-s", blob.id)) <= _LARGEST_POINTER
            return is_small and self._is_content_of(self._run("cat-file", "blob", blob.id), path)
        return False

    def _is_content_of(self, pointer: bytes, path: str) -> bool:
        found, file = _LFS_POINTER.match(pointer), self._folder / path
        if found is None or not file.is_file():
            return False
        with file.open("rb") as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest() == found[1].decode()

    def _contents(self, object_ids: list[str]) -> Iterator[bytes]:
        with tempfile.TemporaryFile() as batch:
            names = "".join(f"{each}\n" for each in object_ids).encode()
            command = self._command("cat-file", "--batch")
            subprocess.run(command, input=names, stdout=batch, stderr=subprocess.DEVNULL, env=_environment())
            batch.seek(0)
            for _ in object_ids:
                header = batch.readline().split()
                if len(header) != 3:
                    raise UsageError("--base: this partial clone lacks files of the base. Clone without --filter.")
                yield batch.read(int(header[2]))
                batch.readline()

    def _records(self, *arguments: str) -> list[str]:
        return [os.fsdecode(record) for record in self._run(*arguments).split(b"\0") if record]

    def _ask(self, *arguments: str, may_fail: bool = False) -> str:
        return os.fsdecode(self._run(*arguments, may_fail=may_fail)).removesuffix("\n")

    def _run(self, *arguments: str, may_fail: bool = False) -> bytes:
        done = subprocess.run(
            self._command(*arguments), stdin=subprocess.DEVNULL, capture_output=True, env=_environment()
        )
        if done.returncode and not may_fail:
            said = " ".join(done.stderr.decode(errors="replace").split())
            partial = " If this is a partial clone, clone without --filter." if arguments[0] == "cat-file" else ""
            raise UsageError(f"--base: git cannot read {self._folder}: {said}{partial}")
        return b"" if done.returncode else done.stdout

    def _command(self, *arguments: str) -> list[str]:
        safe = ["--no-pager", "--no-replace-objects", "-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}"]
        return ["git", "-C", str(self._folder), *safe, *arguments]


def _environment() -> dict[str, str]:
    # A hook's GIT_DIR would outrank the audited folder. No protocol is allowed, since a partial clone fetches
    # what it lacks with a command from its config.
    kept = {name: value for name, value in os.environ.items() if not re.match(r"GIT_(?!CONFIG|EXEC_PATH)", name)}
    return kept | {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1", "GIT_OPTIONAL_LOCKS": "0"}


def _blob_hash(size: int, like: Blob) -> "hashlib._Hash":
    return hashlib.new("sha1" if len(like.id) == 40 else "sha256", b"blob %d\0" % size, usedforsecurity=False)


def _id_of(content: bytes, like: Blob) -> str:
    digest = _blob_hash(len(content), like)
    digest.update(content)
    return digest.hexdigest()
