"""How much of the host a run may take."""

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cores() -> int:
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost.isdecimal() and int(outermost) > 0:
        return min(int(outermost), 1024)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_host_bytes() -> int:
    limits = [psutil.virtual_memory().available, resource.getrlimit(resource.RLIMIT_AS)[0]]
    limits += [each - psutil.Process().memory_info().rss for each in cgroup_limits()]
    return int(min(each for each in limits if each > 0))


def cgroup_limits() -> Iterator[int]:
    """Those of a container or a cluster's job, under cgroups 2 and 1."""
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else []:
        own = Path(line.split(":", 2)[2].lstrip("/"))
        for group in (own, *own.parents):
            for name in (f"{group}/memory.max", f"memory/{group}/memory.limit_in_bytes"):
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    yield int(Path("/sys/fs/cgroup", name).read_text())
