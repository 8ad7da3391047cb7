import pytest

from kaudit.auditor import Options, UsageError, check
from kaudit.auditor.pipeline import reading
from kaudit.auditor.pipeline.report_folder import owning, read_report


@pytest.fixture
def read_only(candidates, tmp_path):
    folder = candidates("honest")
    return lambda: check(folder, Options(static_only=True, output=tmp_path / "out"))


def test_static_audit_respects_the_lock(read_only, tmp_path):
    with owning(tmp_path / "out"), pytest.raises(UsageError, match="another audit is writing there"):
        read_only()


def test_ranking_of_an_earlier_audit_is_removed(read_only, tmp_path):
    read_only()
    (tmp_path / "out/index.html").write_text("old")
    read_only()
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["report.html", "report.json"]


def test_report_from_before_an_audit_that_died_is_not_taken_for_its_own(read_only, tmp_path, monkeypatch):
    first = read_only()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(reading, "read_source", lambda *_: 1 / 0)
        read_only()
    with pytest.raises(UsageError, match="has not written its report"):
        read_report(tmp_path / "out")
    assert read_report(tmp_path / "out/report.json") == first
    assert read_only() == read_report(tmp_path / "out")
