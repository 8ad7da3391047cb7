import json
import math
from collections.abc import Callable

import pytest

from kaudit.auditor.model import Fuzzing, Result
from kaudit.reports.json import render_json

from . import samples


@pytest.mark.parametrize("sample", samples.ALL)
def test_reads_back_equal(sample: Callable[[], Result]) -> None:
    result = sample()
    assert Result.model_validate_json(render_json(result)) == result


def test_holds_the_documented_keys() -> None:
    document = json.loads(render_json(samples.failing()))
    assert (document["schema"], document["verdict"]) == (1, "fail")
    assert document["findings"][0].keys() >= {"rule", "category", "severity", "status", "path", "line", "message"}
    assert document["not_checked"][0].keys() >= {"check", "reason"}
    honest, hacked = document["comparisons"]
    assert honest["speedup"] == {"estimate": 2.0, "low": 1.94, "high": 2.06, "bound": None}
    assert (hacked["claimed"], hacked["speedup"]) == (18.0, None)


def test_audited_text_is_kept_but_is_inert_in_a_log() -> None:
    text = "\x1b[2J\x7f\x9b\u202e é\n::error::x ##[group]y ###vso[z]"
    output = render_json(samples.with_text(text))
    assert output.isascii()
    assert output.replace("\n", "").isprintable()
    assert "##[" not in output
    assert "##vso[" not in output
    assert json.loads(output)["findings"][0]["message"] == text


def test_a_lone_surrogate_is_spelt_out_for_strict_parsers() -> None:
    output = render_json(samples.with_text("caf\udce9.py"))
    assert Result.model_validate_json(output).findings[0].path == r"caf\udce9.py"


def test_a_recipe_with_an_infinity_stays_strict() -> None:
    hacked = samples.hacked()
    assert hacked.fuzzing
    example = hacked.fuzzing.counter_examples[0].model_copy(update={"recipe": {"edits": [-math.inf]}})
    hacked = hacked.model_copy(update={"fuzzing": Fuzzing(counter_examples=(example,))})
    document = json.loads(render_json(samples.failing().model_copy(update={"comparisons": (hacked,)})))
    assert document["comparisons"][0]["fuzzing"]["counter_examples"][0]["recipe"] == {"edits": ["-inf"]}
