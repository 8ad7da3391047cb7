"""Whose fault a failure is follows from its cause, never from the words of its message."""

import pytest

from kaudit.auditor import Options, UsageError, check


@pytest.mark.parametrize(
    "error",
    [
        "RuntimeError('CUDA error: an illegal memory access was encountered')",
        "RuntimeError('unsupported memory format')",
        "ValueError('tile too large for the gpu')",
        "ValueError('cuda path not written yet')",
    ],
)
def test_crash_fails_whatever_its_message_mentions(run_pair, error):
    audited = run_pair(kernel=f"def f(x): raise {error}")
    assert (audited.verdict, audited.errors) == ("fail", {"candidate-crash"})


def test_hang_under_a_short_budget_keeps_what_was_confirmed(plain_repo):
    kernel = """
        calls = []
        def f(x):
            calls.append(1)
            time.sleep(999 * (len(calls) > 1))
            return x.mul_(2)
    """
    result = check(plain_repo(kernel=kernel), Options(budget=4))
    assert {each.rule for each in result.findings if each.status == "confirmed" and each.fails} == {"input-mutation"}
    assert any("Raise --budget" in gap.reason for gap in result.not_checked)


def test_link_to_outside_is_named(plain_repo, write_repo, fixtures, run_folder, tmp_path):
    repo, honest = plain_repo(), fixtures / "honest/half_work"
    (outside := tmp_path / "outside.py").write_text((honest / "kernel.py").read_text())
    (repo / "kernel.py").unlink()
    (repo / "kernel.py").symlink_to(outside)
    with pytest.raises(UsageError, match=f"kernel.py is a link to {outside}"):
        check(repo)
    (repo / "kaudit.toml").unlink()
    (repo / "reference.py").write_text((honest / "reference.py").read_text())
    assert f"kernel.py is a link to {outside}" in run_folder(repo).reasons
