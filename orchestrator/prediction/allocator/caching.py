"""A model of PyTorch's CUDA caching allocator.

It follows c10/cuda/CUDACachingAllocator.cpp. The allocator reserves segments from the driver and cuts them into blocks.
Small and large requests have separate segments, and each kind has a list of its free blocks. So has each stream.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable

from ...units import MIB
from ..rounding import round_up
from .addresses import Addresses

# All from c10/core/AllocatorConfig.h:
MIN_BLOCK = 512  # kMinBlockSize: every request is rounded up to a multiple of this
LARGEST_SMALL = MIB  # kSmallSize
SMALL_SEGMENT = 2 * MIB  # kSmallBuffer
LARGE_SEGMENT = 20 * MIB  # large_segment_size
_OWN_SEGMENT_FROM = 10 * MIB  # kMinLargeAlloc: from here, a new segment is sized for the request
_OWN_SEGMENT_MULTIPLE = 2 * MIB  # kRoundLarge


class CapExceeded(Exception):
    """A segment of `size` bytes would pass the cap, even with the cache released."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size = size


def segment_size(size: int) -> int:
    """What is reserved for a request that no free block can serve: get_allocation_size."""
    if size <= LARGEST_SMALL:
        return SMALL_SEGMENT
    return LARGE_SEGMENT if size < _OWN_SEGMENT_FROM else round_up(size, _OWN_SEGMENT_MULTIPLE)


class Block:
    """A part of a segment, linked to its neighbours there."""

    has_memory = True
    __slots__ = ("address", "after", "before", "free_list", "live", "size")

    def __init__(
        self,
        address: int,
        size: int,
        free_list: "FreeList",
        before: "Block | None" = None,
        after: "Block | None" = None,
    ) -> None:
        self.address, self.size, self.free_list = address, size, free_list
        self.before, self.after = before, after
        self.live = False

    def split(self, size: int) -> "Block":
        """Keep the first `size` bytes, and return the rest."""
        rest = Block(self.address + size, self.size - size, self.free_list, self, self.after)
        if self.after:
            self.after.before = rest
        self.after, self.size = rest, size
        return rest

    def absorb(self, following: "Block") -> None:
        """Merge the next block into this one."""
        self.size += following.size
        self.after = following.after
        if self.after:
            self.after.before = self


FreeList = list[tuple[int, int, Block]]  # the free blocks, ordered by size and then by address


def add_free(block: Block) -> None:
    insort(block.free_list, (block.size, block.address, block))


def remove_free(block: Block) -> None:
    del block.free_list[bisect_left(block.free_list, (block.size, block.address))]


class Allocator:
    _largest_unsplit = LARGEST_SMALL
    """A remainder up to this size stays part of a large block, and counts as allocated: should_split."""

    def __init__(self, cap: int | None = None) -> None:
        self.cap = cap
        self.highest_demand = 0
        """No cap of this size or more would have made a difference so far."""
        self.allocated = self.reserved = self.peak_allocated = self.peak_reserved = 0
        self.lifetime_peak_reserved = 0  # `reset_peaks` leaves this one
        self._small: FreeList = []
        self._large: FreeList = []
        self._caches = {0: (self._small, self._large)}  # by stream; the two lists above are the current one's
        self.awaited: list[Block] = []
        """Blocks that are freed, but that another stream may still be using. They no longer count as allocated."""
        self.on_segment: Callable[[str, int, int], None] = lambda action, address, size: None
        """Told of memory that is reserved or given back, in the words of PyTorch's trace."""
        self._addresses = Addresses()

    def allocate(self, size: int) -> Block:
        size += -size % MIN_BLOCK
        small = size <= LARGEST_SMALL
        free_list = self._small if small else self._large
        block = self._find(free_list, size) or self._grow(free_list, size)
        if block.size - size > (0 if small else self._largest_unsplit):
            rest = block.split(size)
            insort(free_list, (rest.size, rest.address, rest))
        block.live = True
        self.allocated = allocated = self.allocated + block.size
        if allocated > self.peak_allocated:
            self.peak_allocated = allocated
        return block

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        block.live = False
        free_list = block.free_list
        if (after := block.after) and not after.live:
            del free_list[bisect_left(free_list, (after.size, after.address))]
            block.absorb(after)
        if (before := block.before) and not before.live:
            del free_list[bisect_left(free_list, (before.size, before.address))]
            before.absorb(block)
            block = before
        insort(free_list, (block.size, block.address, block))

    def use_stream(self, stream: int) -> None:
        self._small, self._large = self._caches.setdefault(stream, ([], []))

    def is_of_stream(self, block: Block, stream: int) -> bool:
        return any(block.free_list is free_list for free_list in self._caches.get(stream, ()))

    def free_later(self, block: Block) -> None:
        """Free a block that `record_stream` has marked: insert_events."""
        self.allocated -= block.size
        self.awaited.append(block)

    def synchronize(self) -> None:
        """All streams have done their work: process_events."""
        for block in self.awaited:
            self.allocated += block.size  # `free` takes it off again
            self.free(block)
        self.awaited.clear()

    def allocate_small_at(self, address: int, size: int) -> Block:
        """Allocate a block where it is known to go, which must be free. The peak is left to the caller."""
        block = next(block for room, start, block in self._small if start <= address < start + room)
        remove_free(block)
        if block.address < address:
            head, block = block, block.split(address - block.address)
            add_free(head)
        if block.size > size:
            add_free(block.split(size))
        block.live = True
        self.allocated += size
        return block

    def release(self) -> None:
        """Give back the segments that are wholly free, as `torch.cuda.empty_cache` does."""
        self.synchronize()
        for free_lists in self._caches.values():
            for free_list in free_lists:
                self._release(free_list)

    def move_context(self) -> None:
        self._addresses.move_context()

    def reset_peaks(self) -> None:
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def layout(self) -> list[tuple[int, int]]:
        """The free blocks. Two equal layouts, with the same bytes allocated, answer all requests alike."""
        return [(address, size) for small, large in self._caches.values() for size, address, _ in small + large]

    def segments(self, live: Iterable[Block]) -> list[list[Block]]:
        """Each one's blocks, in order. The allocator does not keep those that are `live`."""
        free = (block for small, large in self._caches.values() for _, _, block in small + large)
        found: list[list[Block]] = []
        for block in sorted((*live, *self.awaited, *free), key=lambda block: block.address):
            if not (block.before and block.before.has_memory):
                found.append([])
            found[-1].append(block)
        return found

    def is_small(self, block: Block) -> bool:
        return any(block.free_list is small for small, _ in self._caches.values())

    def small_layout(self) -> tuple[tuple[int, int], ...]:
        return tuple([(address, size) for size, address, _ in self._small])

    def has_small_room(self, size: int) -> bool:
        return bool(self._small) and self._small[-1][0] >= size

    def most_reserved_for(self, size: int) -> int:
        """No request of this size makes the allocator reserve more."""
        return size + LARGE_SEGMENT

    def _release(self, free_list: FreeList) -> None:
        for size, address, block in free_list:
            if not (block.before or block.after):
                self.reserved -= size
                self._addresses.free(address, size)
                self.on_segment("segment_free", address, size)
        free_list[:] = [entry for entry in free_list if entry[2].before or entry[2].after]

    def _find(self, free_list: FreeList, size: int) -> Block | None:
        """Remove and return the smallest free block that is large enough."""
        index = bisect_left(free_list, (size,))
        return free_list.pop(index)[2] if index < len(free_list) else None

    def _grow(self, free_list: FreeList, size: int) -> Block:
        """Reserve more memory, and return a free block of at least `size` bytes."""
        size = segment_size(size)
        self._make_room(size)
        self._reserve(size)
        self.on_segment("segment_alloc", address := self._addresses.allocate(size), size)
        return Block(address, size, free_list)

    def _make_room(self, size: int) -> None:
        self.highest_demand = max(self.highest_demand, self.reserved + size)
        if self.cap is not None and self.reserved + size > self.cap:
            self.release()
            if self.reserved + size > self.cap:
                raise CapExceeded(size)

    def _reserve(self, size: int) -> None:
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        self.lifetime_peak_reserved = max(self.lifetime_peak_reserved, self.reserved)
