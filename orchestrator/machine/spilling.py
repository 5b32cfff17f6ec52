"""Caps for GPUs that do not refuse memory when they are full.

Under WSL2 the driver goes on in the host's memory, slowly. Unified memory is the host's, which hangs without it.
"""

from typing import NamedTuple

import psutil

from ..protocol.cards import OUTSIDE_BYTES
from ..units import MIB
from .hardware import Gpu
from .nvml import NvmlDevice

_UNIFIED_SHARE = 0.85
_HOST_RESERVE = 0.1  # a little more than the share at which a trial is stopped


class Room(NamedTuple):
    """What the allocator can have."""

    usual: int  # with no other program at work
    now: int


def capacity(gpu: Gpu) -> int:
    """What the allocator can have of any idle GPU."""
    return int(gpu.total_bytes * _UNIFIED_SHARE) if gpu.unified else gpu.total_bytes - OUTSIDE_BYTES


def room_on(gpu: Gpu) -> Room | None:
    """None for a GPU that needs no cap."""
    if gpu.unified:
        host = psutil.virtual_memory()
        free = host.available - int(host.total * _HOST_RESERVE)
    elif gpu.spills:
        free = gpu.total_bytes - (NvmlDevice(gpu.uuid).used_bytes() or 0)
    else:
        return None
    return Room(capacity(gpu), max(min(capacity(gpu), free - OUTSIDE_BYTES), MIB))
