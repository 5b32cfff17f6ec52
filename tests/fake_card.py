"""A GPU's allocator, faked over CPU tensors, for the code that reads PyTorch's memory trace.

It patches torch for good, so use it in a process of its own.
"""

import sys
import traceback
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from orchestrator.measure import cuda, cuda_origins
from orchestrator.measure.clock import Clock
from orchestrator.measure.instruments import Instruments
from orchestrator.prediction.allocator.caching import Allocator, CapExceeded

WORKSPACE = 3 * 2**20


class FakeCard(TorchDispatchMode):
    """As on a real one, addresses are used again, and the trace knows no shapes."""

    def __init__(self, cap, backend):
        super().__init__()
        self.allocator, self.live, self.count = Allocator(cap), {}, 0
        self.trace, self.is_recording, self.has_stacks, self.stacks_taken = [], False, False, 0
        self.backend, self.has_native_frames, self.caches_workspace = backend, False, True
        self.allocator.on_segment = self.note

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves((args, result)):
            storage = tensor.untyped_storage() if isinstance(tensor, torch.Tensor) else None
            if storage is not None and storage.nbytes() and (key := storage._cdata) not in self.live:
                self.allocate(key, storage.nbytes())
                weakref.finalize(storage, self.free, key)
        if func is torch.ops.aten.mm.default and "workspace" not in self.live:
            self.allocate("workspace", WORKSPACE)
            if not self.caches_workspace:
                self.free("workspace")
        return result

    def allocate(self, key, size):
        try:
            block = self.allocator.allocate(size)
        except CapExceeded:
            self.note("oom", None, size)
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes") from None
        self.live[key], self.count = (block, size), self.count + 1
        self.note("alloc", block.address, size)

    def free(self, key):
        if key in self.live:
            block, size = self.live.pop(key)
            self.note("free_requested", block.address, size)
            self.note("free_completed", block.address, size)
            self.allocator.free(block)

    def note(self, action, address, size):
        if self.is_recording:
            self.stacks_taken += self.has_stacks
            stack = traceback.walk_stack(sys._getframe()) if self.has_stacks else ()
            frames = [{"filename": f.f_code.co_filename, "line": n} for f, n in stack if f.f_globals is not globals()]
            if self.has_stacks and self.has_native_frames:
                frames.insert(0, {"filename": "CUDACachingAllocator.cpp", "line": 0})
            self.trace.append({"action": action, "addr": address, "size": size, "frames": frames})

    def record(self, enabled="all", context="all", stacks="all", **_):
        if self.backend != "native":
            raise RuntimeError(f"{self.backend} does not yet support recordHistory.")
        self.has_native_frames = stacks == "all"
        self.is_recording, self.has_stacks = bool(enabled), bool(enabled and context)
        if not enabled:
            self.trace = []

    def snapshot(self):
        blocks = [
            {"address": block.address, "size": block.size, "requested_size": size, "state": "active_allocated"}
            for block, size in list(self.live.values())
        ]
        segment = {"device": 0, "total_size": self.allocator.reserved, "blocks": blocks}
        return {"segments": [segment], "device_traces": [list(self.trace)]}

    def stats(self, device):
        allocator = self.allocator
        return {
            "allocated_bytes": {"all": {"current": allocator.allocated, "peak": allocator.peak_allocated}},
            "reserved_bytes": {"all": {"current": allocator.reserved, "peak": allocator.peak_reserved}},
            "allocation": {"all": {"allocated": self.count}},
        }

    def address(self, tensor):
        held = self.live.get(tensor.untyped_storage()._cdata)
        return held and held[0].address


def install(cap=None, backend="native"):
    """Returns the card, and a real GPU's instruments that read it."""
    card = FakeCard(cap, backend)
    torch.cuda.get_allocator_backend = lambda: backend
    torch.cuda.set_device = lambda index: None
    torch.cuda.mem_get_info = lambda: (2**40, 2**40)
    torch.cuda.empty_cache = card.allocator.release
    torch.cuda.memory._record_memory_history, torch.cuda.memory._snapshot = card.record, card.snapshot
    torch._C._cuda_memoryStats = card.stats
    torch._C._cuda_resetPeakMemoryStats = lambda device: card.allocator.reset_peaks()
    torch._C._cuda_resetAccumulatedMemoryStats = lambda device: setattr(card, "count", 0)
    torch._C._cuda_clearCublasWorkspaces = lambda: card.free("workspace")
    torch._C._cuda_getCublasWorkspaceSize = torch._C._cuda_getCublasLtWorkspaceSize = lambda: WORKSPACE
    meter = cuda.CudaMeter(None)
    meter.device, meter.address, cuda_origins._address = torch.device("cpu"), card.address, card.address
    card.__enter__()
    return card, Instruments(meter, Clock())
