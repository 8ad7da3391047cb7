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
        ("name = \u201ca\u201d", "It holds a left double quotation mark"),
        ('reference = "src\\kernels.py:f"', "write paths with /"),
        ("allow.lower_precision = True", "in lower case"),
        ('allow.lower_precision = "true"', "without quotes"),
        ("reference = kernel.py:f", "Text needs quotes"),
        ("reference: kernel.py", "Write `key = value`"),
        ("```toml\nclaimed = 2\n```", "Markdown code fence"),
        ("<<<<<<< HEAD\nclaimed = 2", "merge conflict"),
        ("{\\rtf1 claimed = 2}", "rich text"),
        ('[tasks]\nname = "a"', "double brackets, [[tasks]]"),
        ('\n[[suppress]]\nrule = "a"\npath = "b"', ":2: `suppress.reason`: it is missing"),
    ],
)
def test_mistake_is_named(tmp_path, text, said):
    (tmp_path / "kaudit.toml").write_text(text)
    with pytest.raises(UsageError) as error:
        load_config(tmp_path)
    assert said in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "text",
    [
        'name = "é"\r\nshapes = [[2, 3]]\r\n',
        '[tool.kaudit]\rname = "é"\rshapes = [[2, 3]]',
        "[kaudit] \n\tname = 'é'\n\tshapes = [\n[2, 3], # one\n]\n\n",
    ],
)
def test_file_as_editors_save_it(tmp_path, encoding, text):
    (tmp_path / "kaudit.toml").write_bytes(text.encode(encoding))
    settings = load_config(tmp_path).settings
    assert (settings.name, settings.shapes) == ("é", [{"0": 2, "1": 3}])


def test_pyproject_table_is_read_and_other_tables_are_not(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "x"\n[tool.kaudit]\nclaimed = 2')
    assert load_config(tmp_path).settings.claimed == 2


def test_tasks_inherit_the_top_level_keys(tmp_path):
    (tmp_path / "kaudit.toml").write_text('claimed = 2.0\n[[tasks]]\nname = "a"\n[[tasks]]\nclaimed = 3.0')
    assert [task.claimed for task in load_config(tmp_path).settings.task_settings()] == [2, 3]


def test_legacy_encoding_is_named_with_its_line(tmp_path):
    (tmp_path / "kaudit.toml").write_bytes("claimed = 2\n# café".encode("cp1252"))
    with pytest.raises(UsageError, match=r":2: not UTF-8"):
        load_config(tmp_path)


@pytest.mark.parametrize("name", ["kaudit.toml.txt", "Kaudit.toml", ".kaudit.toml", "KAUDIT.TOML"])
def test_misnamed_file_is_not_passed_over(tmp_path, name):
    (tmp_path / name).write_text("claimed = 2")
    with pytest.raises(UsageError, match=r"named exactly kaudit\.toml"):
        load_config(tmp_path)


def test_broken_link_is_not_passed_over(tmp_path):
    (tmp_path / "kaudit.toml").symlink_to("moved.toml")
    with pytest.raises(UsageError, match="broken link"):
        load_config(tmp_path)
