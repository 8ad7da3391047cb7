"""The targets of links, on a page and between pages."""

import hashlib
import posixpath
import re
from collections import Counter
from collections.abc import Iterable
from urllib.parse import quote

from kaudit.auditor.model import Finding


def finding_anchors(findings: Iterable[Finding]) -> dict[int, str]:
    """By number on the page. One made from a fingerprint is the same in the next audit's report."""
    anchors: dict[int, str] = {}
    taken: Counter[str] = Counter()
    for number, finding in enumerate(findings, 1):
        anchor = f"f-{_as_id(finding.fingerprint)}" if finding.fingerprint else f"finding-{number}"
        taken[anchor] += 1  # Several kernels can have the same finding in a file that they share.
        anchors[number] = anchor if taken[anchor] == 1 else f"{anchor}.{taken[anchor]}"
    return anchors


def rule_anchor(rule: str) -> str:
    return f"rule-{_as_id(rule)}"


def page_in(folder: str, page: str) -> str:
    """Always a relative link, whatever a stored report holds."""
    return "./" + quote(posixpath.normpath(f"./{folder}/{page}"), errors="replace")


def _as_id(text: str) -> str:
    return text if re.fullmatch(r"[a-z0-9-]+", text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:20]
