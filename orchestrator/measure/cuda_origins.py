"""The origins of a real GPU's blocks, put together from the allocator's trace and from what Python saw meanwhile.

Python runs between allocations, so each place and each sighting is noted with the number of allocations so far.
"""

import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..protocol.allocations import Kind
from . import lines
from .origin_log import WINDOW_ALLOCATIONS, OriginLog, Seen, sightings
from .origins import Blocks, Journal, Origin, Place, Sighting, its_own_key

Entry = dict[str, Any]  # as in `torch.cuda.memory._snapshot()`
_RESERVING = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


class Snapshot(NamedTuple):
    trace: list[Entry]
    blocks: dict[int, Entry]  # the live ones, by address
    reserved: int


class Allocator(Protocol):
    def allocations(self) -> int: ...

    def read_snapshot(self) -> Snapshot: ...

    def record_stacks(self, on: bool) -> None: ...

    def forget_trace(self) -> None:
        """Unless the breakdown still needs it."""


class _Note(NamedTuple):
    allocations: int
    place: Place | None
    sightings: list[tuple[Hashable, Sighting]]


class CudaOriginLog(OriginLog):
    slows_the_task = True

    def __init__(self, allocator: Allocator) -> None:
        self._allocator = allocator
        self._notes: deque[_Note] = deque()
        self._read_place: Place | None = None  # as of the last allocation that has been read from the trace
        self._read = self._latest = 0  # how many allocations have been read, and how many there were at the last note
        self._read_at_oom = -1
        self._live: dict[Hashable, Origin] = {}  # by address
        self._addresses: dict[Origin, int] = {}  # of the blocks that may be workspaces
        self._sizes: dict[Hashable, int] = {}  # what the allocator counts for each live block, by its origin
        self._events: list[tuple[Hashable, int]] = []
        self._is_whole = True
        self._workspace_sizes: set[int] = set()

    def note(self, seen: Iterable[Seen]) -> None:
        if self.place is not None:
            self.move(self.place, seen)

    def move(self, place: Place | None, seen: Iterable[Seen] = ()) -> None:
        if place is None:
            self._allocator.record_stacks(False)
            self.at_oom = None
        elif self.place is None:
            self._start()
        self.place, self._latest = place, self._allocator.allocations()
        self._notes.append(_Note(self._latest, place, sightings(seen, _address)))

    def is_full(self) -> bool:
        return self._latest - self._read + len(self._events) // 2 > WINDOW_ALLOCATIONS

    def take(self, with_live: bool) -> Callable[[], Journal] | None:
        self._read_trace()
        self._allocator.forget_trace()
        journal, is_whole = Journal(self._events, self._sizes, its_own_key), self._is_whole
        self._events, self._is_whole = [], True
        return (lambda: journal) if is_whole else None

    def find_workspaces(self, origins: Iterable[Origin]) -> None:
        """Mark the cached workspaces: the blocks that PyTorch frees when it is told to clear them."""
        try:
            before = self._allocator.read_snapshot().blocks
            torch._C._cuda_clearCublasWorkspaces()
            after = self._allocator.read_snapshot().blocks
        except RuntimeError:  # the error that ended the trial has left the device broken
            return
        freed = {(address, before[address]["requested_size"]) for address in before.keys() - after.keys()}
        for origin in origins:
            if not origin.is_seen and (self._addresses.get(origin), origin.size) in freed:
                origin.kind = Kind.WORKSPACE

    def catch_up(self) -> None:
        """Call it before the trace is cleared."""
        if self.place is not None and self._allocator.allocations() > self._read:
            self._read_trace()

    def _read_trace(self) -> None:
        total, snapshot = self._allocator.allocations(), self._allocator.read_snapshot()
        births = [index for index, entry in enumerate(snapshot.trace) if entry["action"] == "alloc"]
        if (older := len(births) - (total - self._read)) < 0:  # the trace has overflowed, or the task has cleared it
            self._is_whole, self.at_oom = False, None
            self._live.clear()
            while self._notes and self._notes[0].allocations < total:
                self._read_place = self._notes.popleft().place
        else:
            self._follow(snapshot.trace[births[older - 1] + 1 if older else 0 :], snapshot)
        self._read = total
        self._settle(snapshot.blocks)

    def _start(self) -> None:
        self._allocator.record_stacks(True)
        self._notes.clear()
        self._live.clear()
        self._events, self._is_whole, self._read = [], True, self._allocator.allocations()
        self._settle(self._allocator.read_snapshot().blocks)

    def _follow(self, trace: list[Entry], snapshot: Snapshot) -> None:
        """It starts just after the last allocation that was read, so it may repeat some frees and an OOM."""
        known_oom = self._read_at_oom
        self._workspace_sizes = _get_call_workspace_sizes()
        for index, entry in enumerate(trace):
            action = entry["action"]
            if action == "alloc":
                self._apply_notes()
                self._live[entry["addr"]] = origin = self._origin_of(entry)
                self._events.append((origin, origin.size))
                self._read += 1
            elif action == "free_requested":
                self._apply_notes()
                if freed := self._live.pop(entry["addr"], None):
                    if self._is_call_workspace(freed):
                        freed.kind = Kind.WORKSPACE
                    self._events.append((freed, -freed.size))
            elif action == "oom" and self._read != known_oom:
                self._read_at_oom = self._read
                later = sum(_RESERVING.get(each["action"], 0) * each["size"] for each in trace[index:])
                self._note_oom(snapshot.reserved - later)

    def _is_call_workspace(self, freed: Origin) -> bool:
        """Return whether a block is a BLAS workspace that one call allocated and freed, as torch does from 2.15.

        Such a block has a workspace's size, is never a Python tensor, and is freed before any other allocator event.
        """
        is_latest = bool(self._events) and self._events[-1][0] is freed
        return is_latest and not freed.is_seen and freed.size in self._workspace_sizes

    def _note_oom(self, reserved: int) -> None:
        alive = dict(self._live)

        def blocks() -> Blocks:
            sizes = [(each, self._sizes.get(each) or each.size + -each.size % 512) for each in alive.values()]
            return Blocks(sizes, max(reserved - sum(size for _, size in sizes), 0))

        self.at_oom = blocks

    def _origin_of(self, entry: Entry) -> Origin:
        place = self._read_place
        if place is None or place.line:
            return Origin(entry["size"], place, place and place.line)
        stack = ((each["filename"], each["line"]) for each in entry.get("frames", ()))
        return Origin(entry["size"], place, *lines.find(stack, in_module=place.module is not None))

    def _apply_notes(self) -> None:
        """A tensor that was seen between two allocations was alive after the first, whatever has been freed since."""
        while self._notes and self._notes[0].allocations <= self._read:
            _, self._read_place, seen = self._notes.popleft()
            for address, sighting in seen:
                if origin := self._live.get(address):
                    origin.learn(sighting)

    def _settle(self, blocks: dict[int, Entry]) -> None:
        """Make the live origins those of the blocks that are really alive."""
        for address in blocks.keys() - self._live.keys():
            self._live[address] = Origin(blocks[address]["requested_size"], None)
        self._apply_notes()
        for gone in self._live.keys() - blocks.keys():
            self._events.append((origin := self._live.pop(gone), -origin.size))
        self._sizes = {self._live[address]: block["size"] for address, block in blocks.items()}
        self._addresses |= {self._live[address]: address for address in blocks if not self._live[address].is_seen}


def _get_call_workspace_sizes() -> set[int]:
    """Return the sizes in bytes of cuBLAS's and cuBLASLt's workspaces, or none if torch caches them."""
    if torch.__version__ < "2.15" or os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") == "1":
        return set()
    return {torch.backends.cuda.cublas_workspace_size(), torch.backends.cuda.cublaslt_workspace_size()}


def _address(tensor: Tensor) -> int | None:
    """Not through the storage: once Python has held that, autograd no longer adds gradients into it in place."""
    if not tensor.is_cuda or not tensor.numel():
        return None
    return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()
