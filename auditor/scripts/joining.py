"""Makes one trace of two commands that each time one arm."""

from kaudit.auditor.ipc.traces import Arm, Trace
from kaudit.auditor.scripts.commands import Command


def joined(own: tuple[Command, Trace], other: tuple[Command, Trace], *, own_is_first: bool) -> Trace:
    """The other's arms get `run` 1. Each arm is labelled with what sets its command apart."""
    sides = [(0, *own, other[0]), (1, *other, own[0])]
    arms: list[Arm] = []
    for run, command, trace, rival in sides if own_is_first else sides[::-1]:
        later = max((arm.last + 1 for arm in arms), default=0)
        for arm in trace.arms:
            update = {
                "run": run,
                "label": command.difference([rival]),
                "first": arm.first + later,
                "last": arm.last + later,
                # Each process numbers its storages from 0.
                "inputs": tuple(each.model_copy(update={"storage": 2 * each.storage + run}) for each in arm.inputs),
            }
            arms.append(arm.model_copy(update=update))
    traces = own[1], other[1]
    return own[1].model_copy(
        update={
            "arms": tuple(arms),
            "arithmetic": tuple(each for trace in traces for each in trace.arithmetic),
            "left_eager": any(trace.left_eager for trace in traces),
            "skipped_seconds": sum(trace.skipped_seconds for trace in traces),
            "repeating_loops": tuple(each for trace in traces for each in trace.repeating_loops),
        }
    )
