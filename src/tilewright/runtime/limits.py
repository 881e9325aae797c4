"""The share of the machine that this process may use: its CPU affinity, and a container's quotas."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _settings(controller: str, *names: str) -> Iterator[list[str]]:
    """The words of these files in each control group that holds the process, up to the root."""
    groups = {_ROOT, _ROOT / controller}
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups |= {_ROOT / (controller if controllers else "") / part for part in (own, *own.parents)}
    for group in groups:
        with suppress(OSError):
            yield [word for name in names for word in (group / name).read_text().split()]


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for quota, period in (*_settings("cpu", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")):
        if quota.isdigit():
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(cores, 1)


def threads_for(asked: int | None) -> int:
    """More threads than cores would only keep one another waiting."""
    return min(asked or sys.maxsize, usable_cores())


def memory_limit() -> int | None:
    found = (*_settings("memory", "memory.max"), *_settings("memory", "memory.limit_in_bytes"))
    return min((int(limit) for (limit,) in found if limit.isdigit()), default=None)
