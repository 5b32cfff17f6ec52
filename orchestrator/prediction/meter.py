"""The meter of a GPU that is not there."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache, partial

import torch
import torch._dynamo  # before Triton is replaced: Inductor's config would read its defaults from the replacement

from ..measure.meter import History, MemoryMeter, Reading
from .allocator.caching import MIN_BLOCK
from .allocator.ledger import Ledger, spelt_out
from .allocator.passes import Pass
from .allocator.settings import make_allocator
from .kernels.traced_gpu import TracedGpu
from .origins import PredictedOriginLog
from .rounding import round_up
from .shims import (
    bitsandbytes_kernels,
    safetensors_saving,
    torch_build,
    torch_cuda,
    torch_data_parallel,
    torch_distributed,
    torch_kernel_settings,
    torch_legacy_types,
    torch_modes,
    torch_operators,
    torch_recurrent,
    torch_serialization,
    torch_storage,
    torch_streams,
    torch_values,
    torch_views,
    transformers_experts,
    transformers_flash,
    transformers_generate,
    transformers_loading,
    yaml_dumping,
)
from .timing.timeline import Timeline
from .tracing.call_memo import CallMemo
from .tracing.fake_device import CUDA, FakeDevice
from .tracing.storage import record_of
from .tracing.tracer import Tracer
from .triton import package as triton


def prepare() -> None:
    """Do the patching that is the same for every trial. Only a warm server for predictions may call it."""
    torch_operators.prepare()
    torch_views.prepare()
    bitsandbytes_kernels.prepare()


class PredictedMeter(MemoryMeter):
    """Making one patches torch so that this process seems to have that GPU. It cannot be undone."""

    granularity = MIN_BLOCK

    def __init__(
        self, gpu: TracedGpu, timeline: Timeline, cap: int | None, warn: Callable[[str], None], world_size: int = 1
    ) -> None:
        self.device = CUDA
        self.on_out_of_memory: Callable[[], bool] = lambda: False
        """Called when memory runs out. If it raises the cap, it returns True, and the request is tried again."""
        self.on_unmodelled_time: Callable[[str], None] = warn
        """Called with a reason when the trace runs code whose time is not modelled."""
        self.allocator = make_allocator(cap)
        self.ledger = Ledger(self.allocator, self._out_of_memory)
        self.tracer = Tracer(gpu, self.ledger, timeline, warn)
        self.origins: PredictedOriginLog = PredictedOriginLog(self.tracer)
        self._recording_from = self._ooms = 0
        self.latest_oom: tuple[int, int] | None = None
        """Its position in the ledger's log, and the size that was refused."""
        self._erased_peaks = (0, 0)
        """The peaks that the task erased with `reset_peak_memory_stats` since our last reading."""
        self._memo = memo = CallMemo(self.tracer)
        self.fake_device = fake_device = FakeDevice(self.tracer, memo)
        triton.install(gpu, timeline)
        torch_build.install()
        torch_operators.install(gpu)
        torch_kernel_settings.install(gpu, self._clear_kernel_caches)
        torch_recurrent.install(gpu, warn)
        torch_values.install(self.tracer)
        torch_cuda.install(self.tracer, self._stats, self._reset_for_task, world_size)
        torch_streams.install(self.tracer)
        torch_data_parallel.install()
        torch_distributed.install(self.tracer, partial(torch_views.show_everything, memo))
        torch_legacy_types.install()
        torch_modes.install(fake_device, warn)
        torch_storage.install(self.tracer)
        torch_serialization.install(self.tracer.made_up)
        safetensors_saving.install()
        yaml_dumping.install()
        transformers_loading.install(self.tracer, lambda reason: self.on_unmodelled_time(reason))
        transformers_generate.install(self.tracer)
        transformers_experts.install()
        transformers_flash.install(self.tracer)
        bitsandbytes_kernels.install(self.tracer, memo)
        self.tracer.__enter__()
        fake_device.__enter__()
        torch_views.install(memo)

    def read_and_reset(self) -> Reading:
        self.tracer.flush()
        self.ledger.readings += 1
        peaks, self._erased_peaks = self._peaks(self._erased_peaks), (0, 0)
        self.allocator.reset_peaks()
        return Reading(self.allocator.allocated, *peaks)

    def configure(self, settings: str) -> bool:
        self.allocator = make_allocator(self.allocator.cap, settings)
        self.ledger.replace_allocator(self.allocator)
        return True

    def reserved(self) -> int:
        return self.allocator.reserved

    def allocations(self) -> int:
        self.tracer.flush()
        return self.ledger.count

    def ooms(self) -> int:
        """How many out-of-memory errors have been raised."""
        return self._ooms

    def record(self, on: bool) -> None:
        self.tracer.flush()
        self._recording_from = len(self.ledger.log)

    def history(self) -> History:
        return self.from_history(lambda history: history)()

    def from_history[Result](self, work: Callable[[History], Result]) -> Callable[[], Result]:
        self.tracer.flush()
        ledger = self.ledger
        log, replayed = ledger.log[self._recording_from :], ledger.replayed
        blocks = {allocation_id: block.size for allocation_id, block in ledger.blocks.items()}

        def history() -> History:
            named = [(ledger.columns[allocation_id], allocation_id, size) for allocation_id, size in replayed.items()]
            named += [each for entry in log if isinstance(entry, Pass) for each in entry.named()]
            rounded = [(column, allocation_id, round_up(size, MIN_BLOCK)) for column, allocation_id, size in named]
            return History([(each, size) for each, size in spelt_out(log) if size], blocks, rounded)

        return cache(lambda: work(history()))

    def remember(self, columns: Iterable[tuple[int, str]]) -> None:
        self.ledger.columns.update(columns)

    def call_in_replays(self, hook: Callable[[], None]) -> None:
        if self.ledger.withheld is None:
            self.ledger.hooks.append((len(self.ledger.log), hook))

    def address(self, tensor: torch.Tensor) -> int | None:
        record = record_of(tensor)
        allocation_id = self.ledger.aliases.get(record.allocation_id, record.allocation_id) if record else None
        return allocation_id if allocation_id in self.ledger.blocks else None

    def looking(self) -> AbstractContextManager[object]:
        return torch._C.DisableTorchFunction()  # the fake device would be asked about each attribute of each tensor

    def release_cache(self) -> None:
        torch.cuda.empty_cache()

    def _clear_kernel_caches(self) -> None:
        self.tracer.clear_effect_cache()
        self._memo.clear()

    def _peaks(self, earlier: tuple[int, int]) -> tuple[int, int]:
        return max(self.allocator.peak_allocated, earlier[0]), max(self.allocator.peak_reserved, earlier[1])

    def _reset_for_task(self) -> None:
        self._erased_peaks = self.read_and_reset()[1:]  # type: ignore[assignment]

    def _stats(self) -> dict[str, int]:
        self.tracer.flush()
        self.ledger.readings += 1
        return {
            "allocated_bytes.all.current": self.allocator.allocated,
            "allocated_bytes.all.peak": self.allocator.peak_allocated,
            "reserved_bytes.all.current": self.allocator.reserved,
            "reserved_bytes.all.peak": self.allocator.peak_reserved,
        }

    def _out_of_memory(self, size: int) -> None:
        if not self.on_out_of_memory():
            self._ooms += 1
            self.latest_oom = len(self.ledger.log), size
            self.origins.note_oom()
            allocator = self.allocator
            raise torch.OutOfMemoryError(
                f"CUDA out of memory (predicted). Tried to allocate {size} bytes with {allocator.allocated} allocated, "
                f"{allocator.reserved} reserved and {allocator.cap} allowed."
            )
