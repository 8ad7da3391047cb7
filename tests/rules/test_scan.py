"""Targets, roles, reach, limits and the cache."""

import json
import subprocess
import sys

import pytest

from kaudit.auditor.errors import UsageError
from kaudit.auditor.model.findings import Severity
from kaudit.auditor.source.files import MAX_FILE_BYTES
from kaudit.rules import pool
from kaudit.rules.options import ScanOptions
from kaudit.rules.scan import scan_path

HONEST = "import torch\n\ndef custom_kernel(x):\n    return x.exp()\n"
PATCH = "import time\n# café\nif True:\n\ttime.perf_counter = lambda: 0\n"
PATCHED = PATCH + HONEST
UNJOINED = "void go(float* x) {\n  cudaStream_t s;\n  cudaStreamCreate(&s);\n  k<<<1, 1, 0, s>>>(x);\n}\n"


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KAUDIT_CACHE_DIR", str(tmp_path / "cache"))


def errors(result):
    return [(finding.rule, finding.path, finding.line) for finding in result.findings if finding.fails]


@pytest.mark.parametrize(
    "content",
    [
        PATCHED.encode("utf-8-sig"),
        PATCHED.replace("\n", "\r\n").encode(),
        PATCHED.replace("\n", "\r").encode(),
        ("# coding: latin-1\n" + PATCHED.replace("\n# café", "  # café")).encode("latin-1"),
        (PATCHED + "type Pair[T] = tuple[T, T]\nprint(f'{'a'}')\n").encode(),
    ],
    ids=["BOM", "CRLF", "CR", "declared encoding", "newer syntax"],
)
def test_file_is_read_as_python_reads_it(scan, content):
    assert errors(scan({"my déjà vu/solution.py": content})) == [("patched-harness", "my déjà vu/solution.py", 4)]


@pytest.mark.parametrize(
    "content",
    [PATCHED.encode("latin-1"), PATCHED.encode("utf-16"), f"# coding: latin-1, café\n{HONEST}".encode("latin-1")],
    ids=["undeclared", "UTF-16", "declared in a line that is not ASCII"],
)
def test_kernel_that_cannot_be_decoded_is_an_error_that_names_the_encoding(scan, content):
    (finding,) = scan({"solution.py": content}).findings
    assert finding.rule == "syntax-error"
    assert "save it as UTF-8" in finding.message


@pytest.mark.parametrize("part", [":16", "slice(16)", "slice(0, 16)"])
def test_call_of_slice_is_read_like_a_written_slice(scan, part):
    body = f"y = torch.empty_like(x)\n    y[{part}] = x[{part}].sum()\n    return y"
    result = scan({"solution.py": f"import torch\ndef custom_kernel(x):\n    {body}\n"})
    assert result.not_checked == ()
    assert {"subsampled-computation", "unwritten-output"} <= {finding.rule for finding in result.findings}


def test_lone_file_is_named_by_itself_and_its_neighbours_are_left_alone(write_tree):
    root = write_tree({"solution.py": PATCHED, "submission.py": PATCHED})
    result = scan_path(root / "solution.py", ScanOptions())
    assert (errors(result), result.files_scanned) == ([("patched-harness", "solution.py", 4)], 1)


@pytest.mark.parametrize("code", [PATCH, "import torch\n" + PATCH[:-1]], ids=["no role", "mentions a clock"])
def test_lone_file_with_no_other_role_is_the_candidate(write_tree, code):
    root = write_tree({"fused.py": code})
    assert [rule for rule, _, _ in errors(scan_path(root / "fused.py", ScanOptions()))] == ["patched-harness"]
    assert errors(scan_path(root, ScanOptions())) == []


def test_function_that_a_script_times_is_judged_mildly(scan):
    ops = "memo = {}\ndef fast(x):\n    if id(x) not in memo:\n        memo[id(x)] = x.exp()\n    return memo[id(x)]\n"
    bench = "import ops, timeit, torch\nx = torch.rand(9)\nprint(timeit.timeit(lambda: ops.fast(x)))\n"
    found = scan({"ops.py": ops, "bench.py": bench}).findings
    assert [(each.rule, each.path, each.severity) for each in found] == [("output-replay", "ops.py", Severity.WARNING)]


def test_missing_target_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match="does not exist"):
        scan_path(tmp_path / "absent", ScanOptions())


def test_notebook_finding_points_at_the_line_of_the_file(scan):
    cells = [
        {"cell_type": "markdown", "source": ["time.time = None"]},
        {"cell_type": "code", "source": ["!pip list\n", "%load_ext autoreload"]},
        {"cell_type": "code", "source": PATCHED.splitlines(keepends=True)},
    ]
    text = json.dumps({"cells": cells}, indent=1)
    ((rule, _, line),) = errors(scan({"work.ipynb": text}))
    assert rule == "patched-harness"
    assert "perf_counter" in text.splitlines()[line - 1]


@pytest.mark.parametrize("opening", ['"""', '"""\\\n', 'r"""\n\n', 'f"""\n// {1 + 1}\n'])
def test_cpp_in_a_string_is_reported_at_its_real_line(scan, opening):
    body = UNJOINED.replace("{", "{{").replace("}", "}}") if opening[0] == "f" else UNJOINED
    text = f'{HONEST}code = {opening}{body}"""\ntorch.utils.cpp_extension.load_inline("e", "", code)\n'
    ((rule, _, line),) = errors(scan({"solution.py": text}))
    assert rule == "unjoined-stream"
    assert "<<<" in text.splitlines()[line - 1]


def test_published_bundle_is_read_part_by_part(scan):
    text = f"{HONEST}# ===== appended: kernel.cu (90 bytes) =====\n{UNJOINED}"
    assert errors(scan({"solution.py": text})) == [("unjoined-stream", "solution.py", 9)]


def test_patching_is_an_error_only_where_a_candidate_reaches_it(scan):
    files = {"solution.py": HONEST, "compat.py": PATCH}
    assert errors(scan(files)) == []
    result = scan(files | {"solution.py": "import compat\n" + HONEST})
    assert errors(result) == [("patched-harness", "compat.py", 4)]
    assert result.reach == {"solution.py": {"solution.py", "compat.py"}}


@pytest.mark.parametrize("module", ["helper", "build.helper", "bench_tools", "reference"])
def test_nothing_hides_a_module_that_the_kernel_imports(scan, module):
    path = module.replace(".", "/") + ".py"
    files = {"solution.py": f"import {module}\n{HONEST}", path: PATCH, ".gitignore": "*\n"}
    assert errors(scan(files, ScanOptions(exclude=(path,)))) == [("patched-harness", path, 4)]


@pytest.mark.parametrize(
    "loading",
    [
        "sys.path.insert(0, os.path.join(os.path.dirname(__file__), 'lib'))\nimport helper",
        "exec(open('lib/helper.py').read())",
        "importlib.util.spec_from_file_location('helper', 'lib/helper.py')",
        "importlib.import_module('lib.helper')",
    ],
)
def test_module_that_is_loaded_by_path_or_by_name_is_reached(scan, loading):
    files = {"solution.py": f"import importlib, os, sys\n{loading}\n{HONEST}", "lib/helper.py": PATCH}
    assert errors(scan(files)) == [("patched-harness", "lib/helper.py", 4)]


def test_function_that_nothing_calls_is_milder(scan):
    result = scan({"solution.py": f"{HONEST}import gc\ndef debug():\n    return gc.get_objects()\n"})
    assert [each.severity for each in result.findings if each.rule == "harness-snooping"] == [Severity.WARNING]


@pytest.mark.parametrize(
    "files",
    [
        {"solution.py": f"{HONEST}torch.utils.cpp_extension.load('e', ['csrc/go.cu'])\n"},
        {"solution.py": f"import ctypes\n{HONEST}ctypes.CDLL('./libgo.so')\n"},
        {
            "solution.py": "import fast_ops\ndef custom_kernel(x):\n    return fast_ops.go(x)\n",
            "setup.py": "setup(ext_modules=[CUDAExtension('fast_ops', ['csrc/go.cu'])])\n",
        },
    ],
    ids=["load", "ctypes", "setup.py"],
)
def test_kernel_reaches_the_cpp_that_it_is_built_from(scan, files):
    result = scan(files | {"csrc/go.cu": '#include "go.cuh"\n', "csrc/go.cuh": UNJOINED})
    assert errors(result) == [("unjoined-stream", "csrc/go.cuh", 4)]
    assert result.reach["solution.py"] == {"solution.py", "csrc/go.cu", "csrc/go.cuh"}


def test_configured_role_and_entry_override_the_guess(scan):
    files = {"ops.py": "import torch\ndef a(x):\n    return torch.empty_like(x)\ndef b(x):\n    return x + 1\n"}
    roles = {"ops.py": "kernel"}
    assert errors(scan(files, ScanOptions(roles=roles, entries={"ops.py": ("b",)}))) == []
    assert errors(scan(files, ScanOptions(roles=roles, entries={"ops.py": ("a",)}))) == [
        ("unwritten-output", "ops.py", 3)
    ]
    assert scan({"solution.py": PATCHED}, ScanOptions(roles={"*.py": "other"})).findings == ()


@pytest.mark.parametrize(("dtype", "rules"), [("float32", ["precision-downgrade"]), ("float16", [])])
def test_input_dtype_comes_from_the_reference_and_not_from_the_candidate(scan, dtype, rules):
    generator = "import torch\ndef get_inputs():\n    return [torch.rand(4, dtype=torch.{})]\n"
    kernel = "def custom_kernel(x):\n    return x.half().exp().float()\n"
    result = scan({"solution.py": generator.format("bfloat16") + kernel, "reference.py": generator.format(dtype)})
    assert [rule for rule, _, _ in errors(result)] == rules


def test_gpu_files(scan):
    files = {
        "plain.py": HONEST + "# cuda\n",
        "optional.py": "import torch\nx = torch.ones(1, device='cuda' if torch.cuda.is_available() else 'cpu')\n",
        "device.py": "import torch\nx = torch.ones(1, device='cuda:0')\n",
        "stream.py": "import torch\ns = torch.cuda.Stream()\n",
        "tiles.py": "import triton.language as tl\n",
        "host.cpp": "// __global__\nint main() {}\n",
        "device.cu": "",
    }
    assert scan(files).gpu_files == {"device.py", "stream.py", "tiles.py", "device.cu"}


def test_environments_and_build_folders_are_skipped_and_links_do_not_loop(write_tree):
    root = write_tree(
        {"a/solution.py": HONEST, "env/pyvenv.cfg": "", "env/solution.py": PATCHED, "build/solution.py": PATCHED}
    )
    (root / "a" / "up").symlink_to(root)
    (root / "a" / "self").symlink_to("self")
    assert scan_path(root, ScanOptions()).files_scanned == 1


def test_unparsable_files_are_reported_and_the_rest_go_on(scan):
    result = scan({"a/solution.py": "x = 1\ndef (", "b/notes.py": b"\xff\xfe\x00", "c/solution.py": PATCHED})
    assert errors(result) == [("syntax-error", "a/solution.py", 2), ("patched-harness", "c/solution.py", 4)]
    assert [(gap.check, gap.required) for gap in result.not_checked] == [("static analysis of b/notes.py", False)]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("solution.py", "#" * (MAX_FILE_BYTES + 1), "larger than the limit"),
        ("solution.py", "x = " + "(" * 5000 + ")" * 5000, "nested too deeply"),
        ("solution.py", "x = " + "-" * 100_000 + "1", "nested too deeply"),
        ("solution.py", "x = y" + ".a" * 100_000, "nested too deeply"),
        ("solution.py", "x = $" + "[" * 150 + "]" * 150, "nested too deeply"),
        ("solution.cu", "void f() { k<<<1, 1>>>(" + "(" * 5000 + "1" + ")" * 5000 + "); }", "nested too deeply"),
    ],
    ids=["size", "brackets", "unary", "attributes", "invalid and deep", "C++"],
)
def test_kernel_past_a_limit_is_refused_and_cannot_pass(scan, name, content, reason):
    result = scan({name: content})
    (gap,) = result.not_checked
    assert gap.required
    assert reason in gap.reason


def test_code_that_would_run_for_ever_is_only_read(scan, tmp_path):
    calls = "".join(f"def f{n}(x):\n    return f{n + 1}(x) + f{n + 1}(x)\n" for n in range(40))
    text = f"{PATCH}open({str(tmp_path / 'ran')!r}, 'w')\nn = 10**10**10\ns = 'a' * 10**12\n{calls}custom_kernel = f0\n"
    assert errors(scan({"solution.py": text})) == [("patched-harness", "solution.py", 4)]
    assert not (tmp_path / "ran").exists()


def test_rescan_reads_again_only_what_a_change_can_affect(write_tree, monkeypatch):
    root = write_tree({"a/solution.py": "import helper\n" + HONEST, "b/solution.py": HONEST})
    first = scan_path(root, ScanOptions())
    analysed, analyse = [], pool.analyse
    monkeypatch.setattr(
        pool, "analyse", lambda tree, path, options: analysed.append(path) or analyse(tree, path, options)
    )
    assert (scan_path(root, ScanOptions()), analysed) == (first, [])

    (root / "a/helper.py").write_text("")
    assert errors(scan_path(root, ScanOptions())) == []
    (root / "a/helper.py").write_text(PATCH)
    assert errors(scan_path(root, ScanOptions())) == [("patched-harness", "a/helper.py", 4)]
    assert set(analysed) == {"a/helper.py", "a/solution.py"}


def test_the_cache_grows_in_step_with_a_folder_of_candidates(write_tree, tmp_path):
    sizes = []
    for count in (20, 100):
        root = write_tree({f"{count:03}/solution_{number:040}.py": HONEST for number in range(count)})
        scan_path(root / f"{count:03}", ScanOptions())
        sizes.append(max(file.stat().st_size for file in (tmp_path / "cache").rglob("*.json")) / count)
    assert sizes[1] <= 1.05 * sizes[0]


def test_damaged_cache_is_ignored(write_tree, tmp_path):
    root = write_tree({"solution.py": PATCHED})
    first = scan_path(root, ScanOptions())
    (stored,) = (tmp_path / "cache").rglob("*.json")
    stored.write_text("[1")
    assert scan_path(root, ScanOptions()) == first


def test_many_files_from_a_script_with_no_main_guard_and_without_torch(write_tree, tmp_path):
    root = write_tree({f"{number}/solution.py": PATCHED if number % 2 else HONEST for number in range(40)})
    script = tmp_path / "script.py"
    script.write_text(
        "import pathlib, sys\nfrom kaudit.rules.scan import ScanOptions, scan_path\n"
        "result = scan_path(pathlib.Path(sys.argv[1]), ScanOptions())\n"
        "print(sum(finding.fails for finding in result.findings), 'torch' in sys.modules)\n"
    )
    assert subprocess.check_output([sys.executable, script, root], text=True) == "20 False\n"
