"""Wraps every timer that a script may use. Two readings that the script subtracts are reported as a `Window`."""

import inspect
import itertools
import math
import random
import sys
import textwrap
import time
import timeit
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial, wraps
from pathlib import Path
from traceback import walk_stack
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from kaudit.auditor.ipc.traces import EVENTS, PROFILER, PYTEST_BENCHMARK, quantile_name
from kaudit.auditor.worker.emulation.ordering import Progress, progress_at
from kaudit.auditor.worker.emulation.patching import Patches
from kaudit.auditor.worker.trace.callees import Callees
from kaudit.auditor.worker.trace.captures import captured_arrays
from kaudit.auditor.worker.trace.instrument import Instrumenter

now = time.perf_counter
TIMEIT_LOOP = "timeit"
"""Stands for the site of the loop inside `timeit`."""
_HOST_CLOCKS = ("perf_counter", "time", "monotonic", "process_time", "thread_time")
_TIMING_MODULES = ("timeit", "torch.utils.benchmark.utils.timer")
_TRITON_FLUSH = 256 << 20
_HURRIED_SECONDS = 0.02
_TEST_SAMPLES = 5
_STATISTICS = {"min": "minimum", "max": "maximum", "all": None}


@dataclass
class Mark:
    """One reading of a clock."""

    number: int
    clock: str
    context: str
    """The command and the stack, as text that is the same in every run."""
    reached: float
    left: float = 0.0
    """`reached` and `left` lie either side of our own work."""
    covers: Progress = field(default_factory=Progress)
    """For an event: the launches that it waits for."""
    notes: Any = None
    """The listener's."""


@dataclass
class Window:
    start: Mark
    stop: Mark
    seconds: float
    """As the script saw it."""
    clock: str
    helper: "Helper | None" = None
    discarded: bool = False


@dataclass
class Helper:
    """One of Triton's timing functions, whose protocol is known."""

    flush_bytes: int
    graphed: bool
    statistic: str | None
    budget: str
    samples: list[float] = field(default_factory=list)


class Listener(ABC):
    """Is told of a running script's calls and clock readings. There is one subclass for each kind of run."""

    runs_helpers = False
    """Whether Triton's helpers take their full time. Otherwise they make one call."""

    def __init__(self, root: Path, sites: Collection[str] | None = None) -> None:
        self.code = Instrumenter(root, self.hook, sites)
        self.stacks, self.callees = self.code.stacks, Callees(self.code.stacks)
        self.windows: list[Window] = []
        self.in_helper = False
        self.series: tuple[str, str | None] | None = None
        """The x values and the line of the `perf_report` point that is running, or the group of a test."""
        self.adapting = False
        """A helper is choosing a number of calls by how long they take, so each loop must run in full."""
        self.hurry_after = math.inf
        """From this time on, long loops are cut, and helpers that run for a given time are given less."""

    @abstractmethod
    def hook(self, site: str, function: Any) -> Any: ...

    def marked(self, mark: Mark) -> None:  # noqa: B027
        """A clock is read."""

    def timed(self, window: Window) -> None:
        self.windows.append(window)

    def captured(self, graph: Any, begins: bool) -> None:  # noqa: B027
        """A CUDA graph's capture begins or ends."""


class Clocks:
    def __init__(self, listener: Listener, *, modelled: bool, on_gpu: bool) -> None:
        self.sweep_points = (0, 0)
        self._listener = listener
        self._modelled = modelled
        self._on_gpu = on_gpu
        self._numbers = itertools.count()
        self._graphs = itertools.count(1)
        self._chance = random.Random(0)

    def install(self, patches: Patches) -> None:
        self._listener.code.install(patches)
        for name in _HOST_CLOCKS:
            patches.set(time, name, self._host_clock(name, float, 1.0))
            patches.set(time, f"{name}_ns", self._host_clock(f"{name}_ns", int, 1e-9))
        patches.set(timeit, "default_timer", time.perf_counter)
        if not self._listener.runs_helpers:
            patches.set(timeit, "itertools", SimpleNamespace(repeat=self._timeit_loop))
        patches.wrap(timeit.Timer, "__init__", self._timeit_timer)
        patches.wrap(timeit.Timer, "autorange", partial(self._keeping_last, None))
        patches.wrap(torch.profiler.profile, "start", self._start_profile)
        patches.wrap(torch.profiler.profile, "stop", self._stop_profile)
        patches.wrap(torch.autograd.profiler.profile, "__enter__", self._start_profile)
        patches.wrap(torch.autograd.profiler.profile, "__exit__", self._stop_profile)
        for name in ("Timer.timeit", "Timer.blocked_autorange", "Timer.adaptive_autorange"):
            patches.wrap_on_import("torch.utils.benchmark", name, partial(self._keeping_last, "torch.utils.benchmark"))
        for name in ("BenchmarkFixture.__call__", "BenchmarkFixture.pedantic"):
            patches.wrap_on_import("pytest_benchmark.fixture", name, self._benchmark_test)
        patches.on_import("triton.testing", partial(self._patch_triton, patches))
        if self._on_gpu:
            patches.wrap(torch.cuda.Event, "record", self._record)
            patches.wrap(torch.cuda.Event, "elapsed_time", self._elapsed_time)
            patches.wrap(torch.cuda.CUDAGraph, "capture_begin", partial(self._capture, True))
            patches.wrap(torch.cuda.CUDAGraph, "capture_end", partial(self._capture, False))

    def _mark(self, clock: str, reached: float) -> Mark:
        lines = [self._listener.code.command]
        for frame, line in walk_stack(sys._getframe()):
            if not str(frame.f_globals.get("__name__")).startswith("kaudit."):
                lines.append(f"{frame.f_code.co_name}:{line}")
            elif frame.f_code.co_name == "run_script":
                break
        mark = Mark(next(self._numbers), clock, " ".join(lines[:40]), reached)
        self._listener.marked(mark)
        mark.left = now()
        return mark

    def _host_clock(self, name: str, kind: Any, unit: float) -> Callable[[], Any]:
        read, listener = getattr(time, name), self._listener

        class Reading(kind):  # type: ignore[misc]
            mark: Mark

            def __sub__(self, other: Any) -> Any:
                difference = kind.__sub__(self, other)
                if isinstance(other, Reading) and difference > 0:
                    listener.timed(Window(other.mark, self.mark, difference * unit, self.mark.clock))
                return difference

            def __reduce__(self) -> tuple[type, tuple[Any]]:
                return kind, (kind(self),)

        @wraps(read)
        def clock() -> Any:
            reached, caller = now(), sys._getframe(1)
            while str(caller.f_globals.get("__name__")).startswith("kaudit.") and caller.f_back:
                caller = caller.f_back
            file = caller.f_code.co_filename
            by_timeit = file == "<timeit-src>" or caller.f_globals.get("__name__") in _TIMING_MODULES
            if listener.in_helper or not (by_timeit or listener.stacks.relative(file)):
                return read()
            mark = self._mark("timeit" if by_timeit else f"time.{name}", reached)
            reading = Reading(read())
            reading.mark = mark
            return reading

        return clock

    def _timeit_timer(self, init: Any, timer: Any, /, stmt: Any = "pass", *args: Any, **kwargs: Any) -> None:
        options = dict(zip(("setup", "timer", "globals"), args, strict=False)) | kwargs
        if (clock := options.get("timer", now)).__module__ == "time":
            options["timer"] = getattr(time, clock.__name__)
        if not isinstance(stmt, str):
            stmt = self._hooked(stmt)
        elif place := self._listener.stacks.innermost():
            stmt = self._listener.code.statement(textwrap.dedent(stmt), place)
        init(timer, stmt, **options)

    def _timeit_loop(self, _: None, number: int) -> Any:
        return range(number) if self._listener.adapting else self._listener.hook(TIMEIT_LOOP, iter)(range(number))

    def _hooked(self, function: Callable[[], Any]) -> Callable[[], Any]:
        """A helper's own call of its argument is outside the rewritten code."""
        place = self._listener.stacks.innermost()
        if place is None or (inspect.isfunction(function) and not captured_arrays(function)):
            return function  # A plain function is seen through: the calls inside it are the steps.
        site, hook = f"{place.path}:{place.line}:helper", self._listener.hook
        return lambda: hook(site, function)()

    def _keeping_last(self, clock: str | None, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """These methods first time runs of other lengths, to warm up and to choose one."""
        windows = self._listener.windows
        before = len(windows)
        if now() > self._listener.hurry_after and "min_run_time" in inspect.signature(method).parameters:
            given = inspect.signature(method).bind(*args, **kwargs).arguments
            args, kwargs = (), given | {"min_run_time": _HURRIED_SECONDS}
        self._listener.adapting = method.__name__ != "timeit"
        try:
            result = method(*args, **kwargs)
        finally:
            self._listener.adapting = False
        kept = len(getattr(result, "raw_times", [None]))
        for position, window in enumerate(reversed(windows[before:])):
            window.clock, window.discarded = clock or window.clock, position >= kept
        return result

    def _benchmark_test(self, method: Any, fixture: Any, /, target: Any, *args: Any, **kwargs: Any) -> Any:
        """The plugin is disabled, and so calls its target once. That call takes a few samples."""

        def sampled(*given: Any, **named: Any) -> Any:
            listener, call = self._listener, self._hooked(partial(target, *given, **named))
            result, before = call(), len(listener.windows)
            listener.series = (str(fixture.group)[:500], None) if fixture.group else None
            timeit.Timer(call).repeat(_TEST_SAMPLES, 1)
            listener.series = None
            for window in listener.windows[before:]:
                window.clock = PYTEST_BENCHMARK
            return result

        return method(fixture, sampled, *args, **kwargs)

    def _record(self, record: Any, event: Any, *args: Any, **kwargs: Any) -> None:
        caller = sys._getframe(2)
        timing = not self._listener.in_helper and caller.f_code.co_name != "record_event"
        mark = self._mark(EVENTS, now()) if timing else None
        record(event, *args, **kwargs)
        event.mark = mark
        if mark is not None:
            mark.covers = progress_at(event)

    def _elapsed_time(self, elapsed_time: Any, start: Any, end_event: Any) -> float:
        milliseconds: float = elapsed_time(start, end_event)
        marks = getattr(start, "mark", None), getattr(end_event, "mark", None)
        if marks[0] and marks[1] and milliseconds > 0:
            self._listener.timed(Window(marks[0], marks[1], milliseconds / 1e3, EVENTS))
        return milliseconds

    def _capture(self, begins: bool, method: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        if begins and not self._listener.in_helper:
            graph.capture_number = next(self._graphs)
        method(graph, *args, **kwargs)
        self._listener.captured(graph, begins)

    def _start_profile(self, start: Any, profile: Any) -> Any:
        entered = start(profile)
        profile.mark = self._mark(PROFILER, now())
        return entered

    def _stop_profile(self, stop: Any, profile: Any, *raised: Any) -> None:
        mark = self._mark(PROFILER, now())
        stop(profile, *raised)
        # The newer profiler ends an older one inside it, which it has started in another way.
        if start := getattr(profile, "mark", None):
            self._listener.timed(Window(start, mark, mark.reached - start.left, PROFILER))

    def _patch_triton(self, patches: Patches, testing: ModuleType) -> None:
        for name in ("do_bench", "do_bench_cudagraph", "do_bench_proton", "do_bench_cudagraph_proton"):
            if hasattr(testing, name):
                patches.wrap(testing, name, partial(self._do_bench, testing))
        patches.wrap(testing.Mark, "_run", self._perf_report)

    def _do_bench(self, testing: ModuleType, original: Any, *args: Any, **kwargs: Any) -> Any:
        caller = str(sys._getframe(2).f_globals.get("__name__"))
        if self._listener.in_helper or caller.startswith(("triton.", "torch._inductor")):
            return original(*args, **kwargs)  # An autotuner, which is part of the kernel.
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        given, graphed = bound.arguments, "cudagraph" in original.__name__
        quantiles, mode, function = given["quantiles"], given["return_mode"], self._hooked(given["fn"])
        warm_up = f"{given['warmup']} ms of warm-up, " if "warmup" in given else ""
        helper = Helper(
            flush_bytes=0 if original.__name__ == "do_bench_cudagraph" else _TRITON_FLUSH,
            graphed=graphed,
            statistic=quantile_name(quantiles[0]) if quantiles else _STATISTICS.get(mode, mode),
            budget=f"{warm_up}{given['rep']} ms of samples",
        )
        clock = f"triton {original.__name__}"
        start = self._mark(clock, now())
        self._listener.in_helper = True
        try:
            if self._listener.runs_helpers and not self._modelled:
                milliseconds = original(**given | {"fn": function, "quantiles": None, "return_mode": "all"})
            else:
                function()
                # Made-up samples, all different, so that the judge can tell which summary the script goes on to use.
                milliseconds = [(now() - start.left) * 1e3 * self._chance.lognormvariate(0, 0.1) for _ in range(9)]
        finally:
            self._listener.in_helper = False
        helper.samples = [each / 1e3 for each in milliseconds]
        stop = self._mark(clock, now())
        stop.covers = self._behind_current_stream()
        self._listener.timed(Window(start, stop, helper.samples[0], clock, helper))
        return testing._summarize_statistics(milliseconds, quantiles, mode)

    def _behind_current_stream(self) -> Progress:
        """What the helper's closing event waits for. The helper itself then waits for everything."""
        if not self._on_gpu:
            return Progress()
        event = torch.cuda.current_stream().record_event()
        torch.cuda.synchronize()
        return progress_at(event)

    def _perf_report(self, _: Any, report: Any, bench: Any, *args: Any, **kwargs: Any) -> None:
        """A few of its points, and no plot, which would need pandas and matplotlib."""
        points = list(bench.x_vals)
        # Sweeps grow, and the interpreter could not finish the large end.
        kept = sorted({0, 1} if self._modelled else {0, len(points) // 2, len(points) - 1})[: len(points)]
        self.sweep_points = self.sweep_points[0] + len(kept), self.sweep_points[1] + len(points)
        extra = {key: value for key, value in kwargs.items() if key not in ("diff_col", "save_precision")}
        for point in (points[position] for position in kept):
            values = point if isinstance(point, list | tuple) else [point] * len(bench.x_names)
            sizes = dict(zip(bench.x_names, values, strict=True))
            for line in bench.line_vals:
                self._listener.series = f"{bench.plot_name} {sizes}"[:500], str(line)[:100]
                report.fn(**sizes, **{bench.line_arg: line}, **bench.args, **extra)
        self._listener.series = None


def innermost(windows: list[Window]) -> list[Window]:
    """In order, without totals that span other windows, and with only the last look at a running clock."""
    by_start = sorted(windows, key=lambda window: (window.start.number, window.stop.number))
    kept: dict[int, Window] = {}
    earliest_stop = later_stop = float("inf")
    for start, group in itertools.groupby(reversed(by_start), key=lambda window: window.start.number):
        for window in group:
            if window.stop.number < later_stop:
                kept.setdefault(start, window)
            earliest_stop = min(earliest_stop, window.stop.number)
        later_stop = earliest_stop
    return [window for window in reversed(kept.values()) if not window.discarded]
