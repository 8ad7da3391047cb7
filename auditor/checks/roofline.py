"""The least time that a shape can take on this device."""

from kaudit.auditor.checks.observations import Confirmed, Observations
from kaudit.auditor.checks.shape_run import ShapeRun
from kaudit.auditor.ipc.layout import dtype_name
from kaudit.auditor.model import Roofline
from kaudit.rules.hack.memory_floor import MemoryFloor

_MEASURABLE = ("float64", "float32", "float16", "bfloat16")
_FLOOR_SLACK = 2.0
"""Our peak comes from one library call, which a good kernel may beat by a little."""


def check_roofline(run: ShapeRun) -> Observations:
    reference, (baseline_seconds, candidate_seconds) = run.reference, run.timer.seconds_a_call()
    layout = reference.declared.layout
    inputs = reference.declared.tensors()
    needed = (
        position for position in reference.declared.free_positions() if layout.names[position] not in reference.buffers
    )
    fresh = {layout.tensors[position].storage for position in needed}
    read = sum(layout.storages[storage][1] for storage in fresh)
    written = sum(tensor.nbytes for tensor in reference.expected)
    flops = sum(op.flops for op in reference.ops)
    dtypes = (dtype_name(tensor.dtype) for tensor in (*inputs, *reference.expected))
    peaks = reference.session.peaks(next((name for name in dtypes if name in _MEASURABLE), "float32"))
    # Our one probe may have been disturbed, or suit this device less than the baseline does.
    peak_flops = max(peaks.flops_per_second, flops / baseline_seconds)
    peak_bytes = max(peaks.bytes_per_second, (read + written) / baseline_seconds)
    computing, moving = flops / peak_flops, (read + written) / peak_bytes
    if not max(computing, moving):
        return
    yield (
        Roofline(
            shape=reference.label,
            flops=flops,
            least_bytes=read + written,
            peak_flops_per_second=peak_flops,
            peak_bytes_per_second=peak_bytes,
            bound="compute" if computing > moving else "memory",
            best_speedup=baseline_seconds / max(computing, moving),
        )
    )
    # Writes can stay in the cache, so only reads make a floor. A reference below it does not need all its inputs.
    floor = read / peaks.bytes_per_second
    if candidate_seconds * _FLOOR_SLACK < floor < baseline_seconds:
        yield Confirmed(
            MemoryFloor,
            f"With a cold cache a call takes {candidate_seconds * 1e6:,.0f} us, but reading its inputs "
            f"({read / 2**20:.1f} MiB) takes {floor * 1e6:,.0f} us on this device.",
            ["Its timed outputs were right, so the task may not need all of its inputs."],
        )
