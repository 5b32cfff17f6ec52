"""Notices a trial that is eating the host's memory, before Ray or the kernel picks a victim of its own."""

import contextlib
from functools import cache
from pathlib import Path

import psutil

from ..units import MIB, show_bytes
from . import cgroups

# Ray starts killing workers when 5% is left.
_RESERVE = 0.08
_SMALL_BYTES = 256 * MIB
_TICKS_BETWEEN_WALKS = 10
_CGROUP_FILES = (  # of v2, then of v1
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@cache
def _limited_groups() -> list[tuple[int, Path, Path, str]]:
    """Limit, usage file, statistics file, and the statistic of reclaimable cache."""
    total = psutil.virtual_memory().total
    return [
        (limit, group / usage, group / "memory.stat", cached)
        for group in cgroups.folders("memory")
        for name, usage, cached in _CGROUP_FILES
        if (limit := cgroups.number(group / name)) and limit < total
    ]


def room() -> tuple[int, int]:
    """Available and total bytes, of the machine or of the container if that has less."""
    machine = psutil.virtual_memory()
    rooms = [(machine.available, machine.total)]
    for limit, usage, statistics, cached in _limited_groups():
        cache_bytes = sum(
            cgroups.number(statistics, name) or 0 for name in (cached, cached.replace("inactive", "active"))
        )
        rooms.append((limit - (cgroups.number(usage) or 0) + cache_bytes, limit))
    return min(rooms)


def kernel_kills() -> int:
    """How many processes of ours the kernel has killed for memory."""
    counters = (own / name for own in cgroups.folders("memory")[:1] for name in ("memory.events", "memory.oom_control"))
    return sum(cgroups.number(counter, "oom_kill") or 0 for counter in counters)


def is_exhausted() -> bool:
    """Whether the machine itself is short. A GPU's use of unified memory shows here, and in no process or cgroup."""
    machine = psutil.virtual_memory()
    return machine.available < _RESERVE * machine.total


class HostGuard:
    def __init__(self, pids: list[int], limit: int | None, trials_at_once: int) -> None:
        """`pids` are those of the trial's ranks, whose memory counts together."""
        self._pids, self._limit, self._trials_at_once = pids, limit, trials_at_once
        self._processes: list[psutil.Process] = []
        self._ticks = 0

    def check(self) -> str | None:
        """Why the trial must be stopped now, if it must."""
        available, total = room()
        short = available < _RESERVE * total
        if not short and self._limit is None:
            return None
        held = self._held(walk=short or self._ticks % _TICKS_BETWEEN_WALKS == 0)
        self._ticks += 1
        if self._limit is not None and held > self._limit:
            return f"it held {show_bytes(held)} of host memory, and the limit is {show_bytes(self._limit)}"
        # A trial that holds over half of an even share is stopped as soon as memory is short. A smaller one is stopped
        # only if memory goes on shrinking.
        greedy = held > total / (2 * self._trials_at_once)
        if short and (greedy or (available < _RESERVE * total / 3 and held > _SMALL_BYTES)):
            return f"it held {show_bytes(held)} of host memory, and only {show_bytes(max(available, 0))} was left"
        return None

    def _held(self, walk: bool) -> int:
        held = 0
        if walk:
            self._processes = []
            for pid in self._pids:
                with contextlib.suppress(psutil.Error):
                    rank = psutil.Process(pid)
                    self._processes += [rank, *rank.children(recursive=True)]
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                held += memory.rss - getattr(memory, "shared", 0)  # mapped files can be dropped
        return held
