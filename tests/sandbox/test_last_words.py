from pathlib import Path

import pytest

from kaudit.auditor.sandbox.last_words import crash_site, last_line


def dump(*threads):
    stacks = (
        "".join(
            [
                f"{title} 0x7f (most recent call first):\n",
                *(f'  File "{file}", line {line} in f\n' for file, line in frames),
            ]
        )
        for title, *frames in threads
    )
    return "hello\nFatal Python error: Aborted\n\n" + "\n".join(stacks) + "\nExtension modules: torch._C (total: 1)\n"


@pytest.mark.parametrize(
    ("log", "site"),
    [
        (dump(("Current thread", ("/lib/ctypes.py", 9), ("/r/a/k.py", 4), ("/r/k.py", 7))), ("a/k.py", 4)),
        (dump(("Thread", ("/r/idle.py", 2)), ("Current thread", ("/r/k.py", 7))), ("k.py", 7)),
        (dump(("Thread", ("/r/k.py", 7))), ("k.py", 7)),
        (dump(("Current thread", (r"/r/kern\xe9l \u4e00.py", 3))), ("kernél 一.py", 3)),
        (dump(("Current thread", ("/r/../secret.py", 3), ("/r/k.py", 0), ("/r", 1))), (None, None)),
        ('  File "/r/k.py", line 3 in f\nhello\n', (None, None)),
    ],
)
def test_crash_is_placed_at_the_innermost_line_of_the_repo(log, site):
    assert (crash_site(log, Path("/r")), last_line(log)) == (site, "hello")
