"""The frozen result that feeds every format."""

from kaudit.auditor.model.accuracy import Accuracy, ArmError, CounterExample, FuzzCase, Fuzzing, Numerics, Quality
from kaudit.auditor.model.base import Record, Verdict
from kaudit.auditor.model.coverage import Assurance, Coverage, UnrunCode
from kaudit.auditor.model.findings import (
    Category,
    Excerpt,
    Finding,
    Location,
    NotChecked,
    Patch,
    Replacement,
    Severity,
    Status,
    Suppression,
)
from kaudit.auditor.model.gate import BaseKernel, Change, Condition, DefinitionChange
from kaudit.auditor.model.result import Comparison, Environment, Result, SandboxLayer
from kaudit.auditor.model.scripts import Control, ProtocolRow, Script, ScriptPair, WaterfallStep, WorkingSetPoint
from kaudit.auditor.model.timing import (
    CacheState,
    Conclusion,
    Interval,
    PeakMemory,
    Roofline,
    Sample,
    Telemetry,
    Timing,
)

__all__ = [
    "Accuracy",
    "ArmError",
    "Assurance",
    "BaseKernel",
    "CacheState",
    "Category",
    "Change",
    "Comparison",
    "Conclusion",
    "Condition",
    "Control",
    "CounterExample",
    "Coverage",
    "DefinitionChange",
    "Environment",
    "Excerpt",
    "Finding",
    "FuzzCase",
    "Fuzzing",
    "Interval",
    "Location",
    "NotChecked",
    "Numerics",
    "PeakMemory",
    "Patch",
    "ProtocolRow",
    "Quality",
    "Record",
    "Replacement",
    "Result",
    "Roofline",
    "Sample",
    "SandboxLayer",
    "Script",
    "ScriptPair",
    "Severity",
    "Status",
    "Suppression",
    "Telemetry",
    "Timing",
    "UnrunCode",
    "Verdict",
    "WaterfallStep",
    "WorkingSetPoint",
]
