from textwrap import indent

import pytest

from kaudit.auditor.pipeline.answers import code_in

PLAIN = "def f(): pass\n"
KERNEL = 'class ModelNew:\n    """Use it so:\n\n    ```python\n    ModelNew()\n    ```\n    """\n'


@pytest.mark.parametrize("code", [PLAIN, KERNEL])
@pytest.mark.parametrize(
    "answer",
    [
        "{}",
        "```\n{}```",
        "so:\r\n~~~py\r\n{}~~~\r\n",
        '```python title="kernel.py"\n{}````\nDone.',
        "```python\n{}",
        "\ufeff```python\n{}```",
        "Here it is: ```python\n{}```\nDone.",
        "<think>Hm.</think><answer>```python\n{}```</answer>",
        "```python\n{}```<|im_end|>",
        "Put it in ```python fences.\n```python\n{}```",
        "```python\ndef draft(): pass\n```\nOr: ```cuda\nint x;\n```\n```python\n{}```\n```python\nprint(1)\n```",
    ],
)
def test_code_is_taken_out_of_its_fence(answer, code):
    assert code_in(answer.format(code)) == code


@pytest.mark.parametrize("width", [2, 3, 4, 8])
def test_a_fence_may_be_indented_in_a_list(width):
    assert code_in("1. So:\n" + indent(f"```python\n{KERNEL}```\n", " " * width) + "2. Run it.") == KERNEL


def test_the_last_fence_may_follow_the_code_directly():
    assert code_in("```python\ndef f(): pass```\n") == "def f(): pass"


@pytest.mark.parametrize("entry", [KERNEL, "def custom_kernel(data): pass\n"])
def test_a_test_below_the_kernel_is_not_taken_for_it(entry):
    assert code_in(f"```python\n{entry}```\nCheck it:\n```python\ndef test(): pass\n```") == entry
