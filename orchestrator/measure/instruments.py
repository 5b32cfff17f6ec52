"""What a trial is measured with."""

from typing import NamedTuple

from ..protocol.orders import Launch
from .clock import Clock
from .cpu import CpuMeter
from .cuda import CudaClock, CudaMeter
from .meter import MemoryMeter


class Instruments(NamedTuple):
    meter: MemoryMeter
    clock: Clock
    reads_host_memory: bool = True  # False where this process holds other things than a real trial's would


def for_real_device(launch: Launch) -> Instruments:
    if launch.device == "cuda":
        return Instruments(CudaMeter(launch.call.cap, launch.snapshot, launch.local_rank), CudaClock())
    return Instruments(CpuMeter(launch.call.cap), Clock())
