from kaudit.rules.base import Rule, Severity


class CompileError(Rule):
    """A kernel that the GPU's compiler rejects has never produced the published result, and this needs no GPU to
    show. It is an error when the compiler got the build's own sources and flags, points into the kernel's code, rejects
    it for other cards too, and the candidate ends on that. A candidate that catches the failure and goes on gets a
    warning. A missing compiler or header makes the verdict `incomplete` instead.
    """

    severity = Severity.ERROR
    summary = "A Triton or CUDA C++ kernel does not compile."
    fix = "Correct the line that the compiler names. If the kernel needs another release of the compiler, install that."
