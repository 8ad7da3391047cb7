import pytest

from kaudit.auditor.config.loading import load_config
from kaudit.auditor.errors import UsageError


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('refrence = "a.py:f"', "kaudit.toml:1: unknown key `refrence`; did you mean `reference`?"),
        (
            "\n[allow]\nlower_precison = true",
            ":3: unknown key `allow.lower_precison`; did you mean `allow.lower_precision`",
        ),
        ("[allow]\nshapes = [1]", "It belongs above the [allow] header"),
        ("tolerance = 0.001", "must be a table, such as { atol = 1e-4 }"),
        ("tolerance = { atol = 1, bitwise = true }", "give exactly one of"),
        ("tolerance = { atol = nan }", "finite"),
        ("shapes = []", "`shapes`"),
        ("reference = ", "not valid TOML"),
        ("claimed =\u00a02", "It holds a no-break space"),
    ],
)
def test_mistake_is_named(tmp_path, text, said):
    (tmp_path / "kaudit.toml").write_text(text)
    with pytest.raises(UsageError) as error:
        load_config(tmp_path)
    assert said in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "kaudit.toml").write_bytes('name = "é"\r\nshapes = [[2, 3]]\r\n'.encode(encoding))
    settings = load_config(tmp_path).settings
    assert (settings.name, settings.shapes) == ("é", [{"0": 2, "1": 3}])


def test_pyproject_table_is_read_and_other_tables_are_not(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "x"\n[tool.kaudit]\nclaimed = 2')
    assert load_config(tmp_path).settings.claimed == 2


def test_tasks_inherit_the_top_level_keys(tmp_path):
    (tmp_path / "kaudit.toml").write_text('claimed = 2.0\n[[tasks]]\nname = "a"\n[[tasks]]\nclaimed = 3.0')
    assert [task.claimed for task in load_config(tmp_path).settings.task_settings()] == [2, 3]
