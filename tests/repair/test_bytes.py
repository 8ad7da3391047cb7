"""All that lies outside a fix is kept, byte for byte, and the patch applies to those bytes."""

import subprocess

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kaudit.auditor.repair import diffs

# A line, and what a fix makes of it.
SCRIPT = [
    ("import time,  torch", None),
    ("def measure( function , size ):", None),
    ("{indent}torch.empty(size, dtype=torch.uint8, device='cuda').zero_()", None),
    ("{indent}torch.cuda.synchronize()", None),
    ("{indent}start=time.perf_counter()", None),
    ("{indent}function(x)", "{indent}function(x){rest}{newline}{indent}torch.cuda.synchronize()"),
    ("{indent}return (time.perf_counter()-start)", None),
    ("x = torch.randn(64,1024,device = 'cuda') ;", None),
    ("slow = measure(torch.exp, 0x10000000)", None),
    ("fast = measure(torch.exp2,  1<<20 )", "fast = measure(torch.exp2,  0x10000000 ){rest}"),
    ("print(slow / \\{newline}   fast)", None),
]
ENCODINGS = {"utf-8": "é日本", "utf-8-sig": "é日本", "latin-1": "éß", "cp1251": "Жя", "shift_jis": "日本"}


@st.composite
def scripts(draw):
    encoding = draw(st.sampled_from(list(ENCODINGS)))
    newline = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    indent = draw(st.sampled_from(["    ", "  ", "\t"]))
    comment = st.text(f"ab '\"#\\{ENCODINGS[encoding]}", max_size=6).map("#{}".format)
    trailing = st.sampled_from(["", " ", "\t"]) | comment.map(" {}".format)
    before = after = "" if encoding.startswith("utf") else f"# coding: {encoding}\n"
    newline = newline if not before or newline == "\n" else "\r\n"
    before = after = before.replace("\n", newline)
    for line, fixed in SCRIPT:
        # Above the clock's second reading, a blank line would go to the wait that is put there.
        gap = draw(st.lists(trailing, max_size=0 if "return" in line else 2))
        style = {"indent": indent, "newline": newline, "rest": draw(trailing)}
        above = "".join(each + newline for each in gap)
        before += above + f"{line}{{rest}}{{newline}}".format(**style)
        after += above + f"{fixed or line + '{rest}'}{{newline}}".format(**style)
    if draw(st.booleans()):
        before, after = before.removesuffix(newline), after.removesuffix(newline)
    return before.encode(encoding), after.encode(encoding)


@settings(max_examples=15, deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(scripts())
def test_only_the_fixed_lines_change(repaired, tmp_path, script):
    before, after = script
    assert repaired(before, unsafe=False) == after
    for spelling in (diffs.unified, diffs.binary):
        file = tmp_path / 'my "bénch".py'
        file.write_bytes(before)
        subprocess.run(["git", "apply"], cwd=tmp_path, input=spelling(file.name, before, after), check=True)
        assert file.read_bytes() == after
