"""Where the time of a call goes, kernel by kernel."""

import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.runtime.perfetto import Slice, write_slices
from tilewright.targets.timing import KernelFacts, Log, Timed

#: Runs a program once, and fills the log.
Logged = Callable[[Log], object]
_MOST_RECORDS = 1 << 20


@dataclass(frozen=True)
class KernelTime:
    kernel: KernelFacts
    #: The modules that it runs for, with a ``*`` for the numbers that differ.
    modules: list[str]
    calls: int
    #: Of all its calls: the median over the runs.
    seconds: float
    #: The share of that time which the threads spent on its tasks, rather than waiting.
    busy: float

    @property
    def flops_per_second(self) -> float:
        return self.kernel.flops * self.calls / self.seconds

    @property
    def bytes_per_second(self) -> float:
        return self.kernel.bytes * self.calls / self.seconds


def record(run: Logged, code: Timed) -> Log:
    """A loop may call kernels without end, so a log holds only the first million records."""
    run(log := Log(min(16 * (len(code.calls) + 1) * code.threads, _MOST_RECORDS)))
    if len(log.records) < min(log.count, _MOST_RECORDS):
        run(log := Log(min(2 * log.count, _MOST_RECORDS)))
    log.records = log.records[: log.count].copy()
    return log


def _patterns(paths: Sequence[str]) -> list[str]:
    alike: dict[tuple[str, ...], list[list[str]]] = {}
    for parts in (path.split(".") for path in paths if path):
        alike.setdefault(tuple("" if part.isdigit() else part for part in parts), []).append(parts)
    return [
        ".".join(min(each) if len(set(each)) == 1 else "*" for each in zip(*found, strict=True))
        for found in alike.values()
    ]


def kernel_times(code: Timed, logs: Sequence[Log]) -> list[KernelTime]:
    """The slowest first."""
    kernel_of, count = np.array([kernel for kernel, _ in code.calls], np.int64), len(code.kernels)

    def totals(log: Log, whole: bool) -> list[float]:
        chosen = log.records[(log.records["thread"] == Log.WHOLE) == whole]
        ticks = np.bincount(kernel_of[chosen["call"]], np.maximum(chosen["end"] - chosen["start"], 1), count)
        return list(ticks * log.seconds_per_tick)

    spans, worked = ([totals(log, whole) for log in logs] for whole in (True, False))
    paths: list[list[str]] = [[] for _ in code.kernels]
    for call in logs[0].records["call"][logs[0].records["thread"] == Log.WHOLE].tolist():
        paths[kernel_of[call]].append(code.calls[call][1])
    found = []
    for position, (kernel, ran) in enumerate(zip(code.kernels, paths, strict=True)):
        seconds, work = (statistics.median(run[position] for run in runs) for runs in (spans, worked))
        if ran and seconds:
            modules = _patterns(list(dict.fromkeys(ran)))
            found.append(KernelTime(kernel, modules, len(ran), seconds, min(work / seconds / code.threads, 1)))
    return sorted(found, key=lambda each: -each.seconds)


def write_trace(path: str | os.PathLike[str], code: Timed, log: Log) -> None:
    """A track of the kernels, named for their modules, and one of each thread's runs of tasks."""

    def slices() -> Iterator[Slice]:
        origin = min(log.records["start"].tolist(), default=0)
        for call, thread, start, end in np.sort(log.records, order=["thread", "start"]).tolist():
            kernel, module = code.kernels[code.calls[call][0]], code.calls[call][1]
            track, name = (
                ("kernels", module or kernel.name) if thread == Log.WHOLE else (f"thread {thread}", kernel.name)
            )
            times = (start - origin) * log.seconds_per_tick, (end - start) * log.seconds_per_tick
            yield Slice("tilewright", track, name, *times, {"kernel": kernel.name, "extents": kernel.extents})

    write_slices(path, slices())
