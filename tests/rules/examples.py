"""Turns an example in a rule's docs into the files of a tree to scan."""

import re
from inspect import cleandoc

from kaudit.auditor.model.findings import Category
from kaudit.auditor.source.flow.vocabulary import words

CUSTOMARY_IMPORTS = {"F": "import torch.nn.functional as F", "tl": "import triton.language as tl"} | {
    name: f"import {name}"
    for name in sorted(
        words("base64 ctypes functools gc inspect json os statistics sys threading time timeit torch triton")
    )
}
STEMS = {Category.BIAS: "bench", Category.TASK: "reference"}


def source_of(example):
    code = cleandoc(example.code) + "\n"
    if example.suffix != ".py":
        return code
    imports = [line for name, line in CUSTOMARY_IMPORTS.items() if re.search(rf"(?<![\w.]){name}[.,]", code)]
    return "\n".join([*imports, code])


def file_name_of(example, category):
    return STEMS.get(category, "solution") + example.suffix


def files_of(example, category):
    beside = {"reference.py": f"import torch\n{example.reference}\n"} if example.reference else {}
    return {file_name_of(example, category): source_of(example)} | beside
