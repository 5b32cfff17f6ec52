"""The control groups that limit this process, as a container or a Slurm job does. Both cgroup v2 and v1 are read."""

import contextlib
import re
from pathlib import Path

_MOUNT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def folders(controller: str) -> list[Path]:
    """This process's group and those above it, innermost first. A container may show only the outer ones."""
    root, own = _MOUNT, ""
    with contextlib.suppress(OSError):
        lines = [line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()]
        # v1 has a tree for each controller. v2 has one for all, and names none.
        paths = {name: path for _, names, path in lines for name in names.split(",")}
        root, own = (_MOUNT / controller, paths[controller]) if controller in paths else (_MOUNT, paths.get("", ""))
    inner = root / own.lstrip("/")
    return [folder for folder in (inner, *inner.parents) if folder.is_relative_to(root) and folder.is_dir()]


def number(file: Path, name: str = "") -> int | None:
    """The number that a file holds, or that follows `name` in it. None for no file, and for no limit."""
    with contextlib.suppress(OSError):
        if match := re.search(rf"^{name} ?(\d+)$", file.read_text(), re.MULTILINE):
            return int(match[1])
    return None


def cpu_quotas() -> list[float]:
    """How many cores' worth of time each group allows."""
    quotas = []
    for folder in folders("cpu"):
        quota, period = number(folder / "cpu.cfs_quota_us"), number(folder / "cpu.cfs_period_us")
        with contextlib.suppress(OSError, ValueError):  # without a quota, v2 says "max"
            quota, period = map(int, (folder / "cpu.max").read_text().split())
        if quota and period:
            quotas.append(quota / period)
    return quotas
