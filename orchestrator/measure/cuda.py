"""The instruments of a real GPU: PyTorch's caching allocator, read as it is, and CUDA's events."""

import pickle
from typing import Any

import torch

from .clock import Clock
from .cuda_origins import CudaOriginLog, Snapshot
from .meter import SNAPSHOT_PROTOCOL, History, MemoryMeter, Reading
from .oom import count_raised

HISTORY_ENTRIES = 1_000_000


class CudaMeter(MemoryMeter):
    granularity = 512

    def __init__(self, cap: int | None, snapshots: bool = False, index: int = 0) -> None:
        self.device, self._index = torch.device("cuda", index), index
        torch.cuda.set_device(index)
        self._snapshots = snapshots
        self._keeps_history = self._keeps_stacks = False
        self.origins: CudaOriginLog = CudaOriginLog(self)
        self._peaks_before_reset = (0, 0)
        _, total = torch.cuda.mem_get_info()  # opens the context, which is then no part of any stage's time
        if cap is not None and cap < total:
            torch.cuda.set_per_process_memory_fraction(cap / total)
            _keep_fraction_under(cap / total)
        self._ooms = count_raised(torch.OutOfMemoryError)
        if snapshots:
            torch.cuda.memory._record_memory_history(stacks="python", max_entries=HISTORY_ENTRIES)
        self._reset = torch._C._cuda_resetPeakMemoryStats
        self._survive_resets("_cuda_resetPeakMemoryStats")
        self._survive_resets("_accelerator_resetPeakStats")

    def _survive_resets(self, name: str) -> None:
        """Scripts and trainers reset the peaks for their own reports, which must not hide a peak from ours."""
        reset = getattr(torch._C, name)

        def remember_and_reset(device: int) -> None:
            reading = self._read()
            self._peaks_before_reset = (reading.peak_allocated, reading.peak_reserved or 0)
            reset(device)

        setattr(torch._C, name, remember_and_reset)

    def _stats(self) -> dict[str, Any]:
        return torch._C._cuda_memoryStats(self._index)

    def _read(self) -> Reading:
        stats = self._stats()
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        return Reading(
            allocated["current"],
            max(allocated["peak"], self._peaks_before_reset[0]),
            max(reserved["peak"], self._peaks_before_reset[1]),
        )

    def read_and_reset(self) -> Reading:
        reading = self._read()
        self._peaks_before_reset = (0, 0)
        self._reset(self._index)
        return reading

    def configure(self, settings: str) -> bool:
        try:
            torch._C._accelerator_setAllocatorSettings(settings)
        except (RuntimeError, ValueError):  # such as another backend
            return False
        return True

    def reserved(self) -> int:
        return int(self._stats()["reserved_bytes"]["all"]["current"])

    def allocations(self) -> int:
        return int(self._stats()["allocation"]["all"]["allocated"])

    def ooms(self) -> int:
        return self._ooms()

    def record(self, on: bool) -> None:
        self.origins.catch_up()
        self._keeps_history = on
        self._set_recording(afresh=True)

    def record_stacks(self, on: bool) -> None:
        self._keeps_stacks = on
        self._set_recording(afresh=False)

    def forget_trace(self) -> None:
        if not self._keeps_history:
            self._set_recording(afresh=True)

    def _set_recording(self, afresh: bool) -> None:
        if self._snapshots:  # everything is recorded from the start
            return
        is_wanted = self._keeps_history or self._keeps_stacks
        if afresh or not is_wanted:
            torch.cuda.memory._record_memory_history(None)
        if is_wanted:
            context = "alloc" if self._keeps_stacks else None
            torch.cuda.memory._record_memory_history(context=context, stacks="python", max_entries=HISTORY_ENTRIES)

    def read_snapshot(self) -> Snapshot:
        snapshot = torch.cuda.memory._snapshot()
        segments = [segment for segment in snapshot["segments"] if segment["device"] == self._index]
        blocks = (block for segment in segments for block in segment["blocks"] if block["state"] == "active_allocated")
        return Snapshot(
            snapshot["device_traces"][self._index],
            {block["address"]: block for block in blocks},
            sum(segment["total_size"] for segment in segments),
        )

    def history(self) -> History:
        trace, blocks, _ = self.read_snapshot()
        signs = {"alloc": 1, "free_completed": -1}
        events = [(e["addr"], signs[e["action"]] * e["size"]) for e in trace if e["action"] in signs]
        return History(events, {address: block["size"] for address, block in blocks.items()})

    def address(self, tensor: torch.Tensor) -> int | None:
        # bitsandbytes pages optimizer state through managed memory, which the allocator never sees.
        if not tensor.is_cuda or getattr(tensor, "is_paged", False):
            return None
        return tensor.untyped_storage().data_ptr()

    def release_cache(self) -> None:
        torch.cuda.empty_cache()

    def snapshot(self) -> bytes | None:
        return pickle.dumps(torch.cuda.memory._snapshot(), SNAPSHOT_PROTOCOL) if self._snapshots else None


def _keep_fraction_under(most: float) -> None:
    """A task may lower its cap with `set_per_process_memory_fraction`, but not lift it."""
    set_fraction = torch._C._cuda_setMemoryFraction
    torch._C._cuda_setMemoryFraction = lambda fraction, device: set_fraction(min(fraction, most), device)


class CudaClock(Clock):
    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(self, start: Any, end: Any) -> float:
        return float(start.elapsed_time(end)) / 1e3
