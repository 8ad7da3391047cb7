"""Triton on the CPU gives what compiled Triton is documented to give."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

CASES = [
    "scalar_arguments",
    "named_numbers_and_loop_variables",
    "boolean_operators",
    "builtin_extremes",
    "imported_names_and_closures",
    "maths_library",
    "heuristics_and_absent_arguments",
    "bfloat16_rounds_as_torch_does",
    "bfloat16_sums_products_and_atomics",
    "float8_saturates",
    "known_good_kernels_pass",
]


@pytest.fixture(scope="module")
def failures():
    command = [sys.executable, Path(__file__).with_name("triton_cases.py"), *CASES]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("case", CASES)
def test_kernel_matches_torch(failures, case):
    assert case not in failures, failures[case]
