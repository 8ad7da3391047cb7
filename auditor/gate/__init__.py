"""The pre-merge gate: a change against its base revision, waived findings, and conditions on the verdict."""
