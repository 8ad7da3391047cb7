from kaudit.rules.base import Rule, Severity


class ApproximateMath(Rule):
    """The hardware's approximate exponential, logarithm, sine and reciprocal are faster than the library's, and lose a
    few bits, or more far from zero. Fast-math flags put them everywhere, and Triton uses some by default. Most tasks
    tolerate that, so it is a note. `tanh.approx` keeps about 11 bits, and on an fp32 task that could not be run it is a
    warning.
    """

    severity = Severity.NOTE
    summary = "The compiled kernel uses approximate instructions, or is built with fast math."
    fix = "If the task needs full accuracy, call the accurate functions and build without `--use_fast_math`."
