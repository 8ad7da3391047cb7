import pytest

from kaudit.auditor.config.loading import load_config
from kaudit.auditor.errors import UsageError
from kaudit.auditor.model import Comparison, Interval
from kaudit.auditor.options import Options
from kaudit.auditor.scripts import claims
from kaudit.auditor.scripts.finding import find_scripts


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("results.json", b'{"runs": [{"speedup": 2, "speedup_std": 9}, {"speedup": "8x"}], "ms": 5}'),
        ("results.json", '{"Speedup": 4}'.encode("utf-16")),
        ("results.csv", b"\xef\xbb\xbfsize;speed-up\r\n1;2,0\r\n2;8,0\r\n"),
        ("results.csv", b"Softmax on an H100\n\nsize,speedup\n1,2\n2,8\n"),
        ("results.txt", b"torch 8 ms\nours 2 ms, 4.0x faster\n"),
    ],
)
def test_results_file(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert claims.from_results_file(tmp_path, load_config(tmp_path)).speedup == pytest.approx(4)


@pytest.mark.parametrize(
    ("claim", "firm", "severity"),
    [(2.2, True, None), (2.5, True, "warning"), (4, True, "error"), (4, False, "warning")],
)
def test_claim_may_take_the_kinder_cache_state(claim, firm, severity):
    cold, hot = Interval(estimate=1, low=0.9, high=1.1), Interval(estimate=2, low=1.9, high=2.1)
    names = dict.fromkeys(("name", "candidate", "reference", "baseline"), "k")
    comparison = Comparison(**names, verdict="pass", measured=cold, measured_hot=hot)
    finding = claims.not_reproduced(claims.Claim(claim, claim, "bench.py", "bench.py", firm=firm), comparison)
    assert (finding and finding.severity) == severity


def test_scripts_are_told_from_helpers_and_tests(write_repo):
    timing = "import time, torch\ndef clock(): return time.perf_counter()\n"
    files = {"util.py": timing, "test_speed.py": f"{timing}clock()", "perf/a.py": "import util\nutil.clock()"}
    repo = write_repo(
        files | {"tutorial.py": f"{timing}if __name__ == '__main__': clock()", "train.py": "import util\nprint(1)"}
    )
    assert {each.path for each in find_scripts(repo, load_config(repo), Options())} == {"perf/a.py", "tutorial.py"}


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ('run = "python ../bench.py"', "there is no ../bench.py inside"),
        ('run = "python bench.py | tee log"', "there is no shell"),
        ('run = "make bench"', "must be a Python script"),
        ('results = "bench.py"', "holds no number"),
    ],
)
def test_bad_configuration_names_its_cause(write_repo, setting, said):
    repo = write_repo({"bench.py": "", "../bench.py": "", "kaudit.toml": f"[benchmark]\n{setting}"})
    with pytest.raises(UsageError, match=said):
        find_scripts(repo, load_config(repo), Options())
        claims.from_results_file(repo, load_config(repo))
