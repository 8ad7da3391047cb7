"""What analysing one file gave, and what that depended on."""

from kaudit.auditor.model.base import Record
from kaudit.auditor.model.findings import Finding, NotChecked
from kaudit.auditor.source.files import Question, SourceTree
from kaudit.auditor.source.roles import Role


class FileReport(Record):
    role: Role
    findings: tuple[Finding, ...]
    not_checked: tuple[NotChecked, ...]
    reach: tuple[str, ...]
    needs_gpu: bool
    digests: dict[str, str]
    """Of every file that was read."""
    answers: tuple[tuple[Question, str], ...]
    """Every question about the layout that was asked, with the digest of its answer."""

    def is_current(self, tree: SourceTree) -> bool:
        return all(tree.digest(path) == digest for path, digest in self.digests.items()) and all(
            tree.answer_digest(question) == digest for question, digest in self.answers
        )
