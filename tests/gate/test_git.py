import hashlib
import shutil

import pytest

from kaudit.auditor import api
from kaudit.auditor.errors import UsageError
from kaudit.auditor.gate.git import Git
from kaudit.auditor.options import Options


def read(folder, base):
    return api.check(folder, Options(static_only=True, base=base))


def test_nothing_that_the_repo_names_is_executed(repo, tmp_path):
    repo.branch({".gitattributes": "* filter=trap diff=trap"})
    trap = tmp_path / "trap"
    trap.write_text(f"#!/bin/sh\ntouch {tmp_path}/sprung\ncat\n")
    trap.chmod(0o755)
    for hook in ("post-index-change", "post-checkout", "reference-transaction"):
        shutil.copy(trap, repo.root / ".git/hooks" / hook)
    for key in (
        *("core.fsmonitor", "core.pager", "core.alternateRefsCommand", "diff.external", "diff.trap.textconv"),
        *("filter.trap.clean", "filter.trap.smudge", "pager.ls-tree"),
    ):
        repo.git("config", key, trap)
    repo.append("kernel.py", "A = 1")
    assert repo.read().change.files == ("kernel.py",)
    assert not (tmp_path / "sprung").exists()
    repo.git("status", "--short")
    assert (tmp_path / "sprung").exists()


def test_partial_clone_is_told_and_fetches_nothing(repo, tmp_path):
    repo.branch()
    repo.commit({"kernel.py": "def f(x): return x"})
    repo.git("config", "uploadpack.allowFilter", "true")
    repo.git("clone", "--quiet", "--filter=blob:none", repo.root.as_uri(), tmp_path / "clone")
    repo.git("-C", tmp_path / "clone", "config", "remote.origin.uploadpack", f"touch {tmp_path}/sprung; false")
    with pytest.raises(UsageError, match="without --filter"):
        read(tmp_path / "clone", "origin/main")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("branches", ["--single-branch", "--no-single-branch"])
def test_shallow_clone_gets_the_cure(repo, tmp_path, branches):
    repo.branch()
    repo.commit({"more.py": ""})
    repo.git("clone", "--quiet", "--depth=1", branches, repo.root.as_uri(), tmp_path / "clone")
    with pytest.raises(UsageError, match=r"shallow clone.*git fetch --unshallow.*fetch-depth: 0"):
        read(tmp_path / "clone", "origin/main")


@pytest.mark.parametrize("ref", ["mian", "--output=x", "main:kernel.py"])
def test_unknown_revision(repo, ref):
    repo.branch()
    with pytest.raises(UsageError, match="no such revision"):
        repo.read(base=ref)


def test_folder_outside_git(repo):
    shutil.rmtree(repo.root / ".git")
    with pytest.raises(UsageError, match="not a git repository"):
        repo.read()


def test_crlf_lfs_and_ignored_files_are_no_change_and_reach_the_base(repo, tmp_path):
    weights = b"\0" * 2000
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{hashlib.sha256(weights).hexdigest()}\nsize 2000"
    repo.branch({"weights.bin": pointer, ".gitignore": "*.log", "naïve name.py": ""})
    repo.write({"run.log": "", "untracked.py": ""})
    (repo.root / "weights.bin").write_bytes(weights)
    (repo.root / "kernel.py").write_bytes((repo.root / "kernel.py").read_bytes().replace(b"\n", b"\r\n"))
    git = Git(repo.root)
    files = git.files_at("main")
    tree = git.working_tree(files, ())
    assert (tree.changed, tree.unversioned) == ({"untracked.py"}, ("run.log",))
    git.write_files(files, tmp_path / "base")
    assert (tmp_path / "base/weights.bin").read_bytes() == weights


def test_moved_submodule_counts_as_changed(repo):
    repo.write({"vendor/fast.py": "A = 1"})
    inside = ("-C", "vendor")
    repo.git(*inside, "init", "--quiet", "--initial-branch=main")
    repo.git(*inside, "add", ".")
    repo.git(*inside, "commit", "--quiet", "--message", "one")
    repo.branch()
    assert repo.read().change.files == ()
    repo.git(*inside, "commit", "--quiet", "--allow-empty", "--message", "two")
    repo.commit()
    assert repo.read().change.files == ("vendor", "vendor/fast.py")
