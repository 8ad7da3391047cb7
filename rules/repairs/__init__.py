"""The libcst transforms that rules name in `transforms`, and what they are written with.

A transform takes a `Fault` and yields each `Edit` that might cure it, the best first. It may guess, since
`auditor/repair/` reads the edited script again and keeps only an edit that works.
"""
