"""The caching allocator with `expandable_segments:True`.

On each stream, small and large requests each get one huge range of addresses. Memory is mapped into it page by page.
"""

from bisect import bisect_left
from typing import NamedTuple

from ..rounding import round_up
from .caching import (
    LARGE_SEGMENT,
    LARGEST_SMALL,
    SMALL_SEGMENT,
    Allocator,
    Block,
    FreeList,
    add_free,
    remove_free,
    segment_size,
)

_RANGE = 1 << 50  # larger than any GPU


class _Gap(Block):
    """Addresses with no memory behind them. It counts as live, so that no free block merges with it."""

    has_memory = False
    __slots__ = ()


class _Range(NamedTuple):
    base: int
    page: int
    gaps: list[Block]  # in order


class ExpandableAllocator(Allocator):
    _largest_unsplit = 0

    def __init__(self, cap: int | None = None) -> None:
        super().__init__(cap)
        self._ranges: dict[int, _Range] = {}  # by the id of the free list

    def _release(self, free_list: FreeList) -> None:
        for _, _, block in list(free_list):
            base, page, gaps = self._ranges[id(free_list)]
            start = base + round_up(block.address - base, page)
            end = base + (block.address + block.size - base) // page * page
            if start < end:
                self._unmap(block, start, end, gaps)

    def _find(self, free_list: FreeList, size: int) -> Block | None:
        index = bisect_left(free_list, (size,))
        if index == len(free_list):
            return None
        # A block counts with the unmapped addresses behind it, so one that could grow is kept for a larger request.
        while index + 1 < len(free_list) and _size_with_gap(free_list[index + 1][2]) < _size_with_gap(
            free_list[index][2]
        ):
            index += 1
        return free_list.pop(index)[2]

    def _grow(self, free_list: FreeList, size: int) -> Block:
        self._make_room(segment_size(size))
        if id(free_list) not in self._ranges:
            base, page = len(self._ranges) * _RANGE, SMALL_SEGMENT if size <= LARGEST_SMALL else LARGE_SEGMENT
            self._ranges[id(free_list)] = _Range(base, page, [_gap(base, _RANGE, free_list)])
        _, page, gaps = self._ranges[id(free_list)]
        # Start at the first gap that is large enough together with the free blocks around it.
        starts = (gap.before if gap.before and not gap.before.live else gap for gap in gaps)
        block = next(start for start in starts if _unused_from(start, size) >= size)
        while block.live or block.size < size:
            gap, have = (block, 0) if block.live else (block.after, block.size)
            assert gap is not None
            block = self._map(gap, min(gap.size, round_up(size - have, page)), gaps)
        remove_free(block)
        return block

    def _map(self, gap: Block, size: int, gaps: list[Block]) -> Block:
        """Map memory into the front of a gap, and return the free block that this becomes a part of."""
        block = Block(gap.address, size, gap.free_list)
        gap.address, gap.size = gap.address + size, gap.size - size
        _link(gap.before, block, *([gap, gap.after] if gap.size else [gap.after]))
        if not gap.size:
            gaps.remove(gap)
        self._reserve(size)
        self.on_segment("segment_map", block.address, size)
        merged = block.before if block.before and not block.before.live else block
        self.allocated += size  # `free` merges it with its neighbours, and takes this off again
        self.free(block)
        return merged

    def _unmap(self, block: Block, start: int, end: int, gaps: list[Block]) -> None:
        """Turn a free block's addresses from `start` to `end` into a gap."""
        remove_free(block)
        self.reserved -= end - start
        self.on_segment("segment_unmap", start, end - start)
        gap = _gap(start, end - start, block.free_list)
        head = Block(block.address, start - block.address, block.free_list)
        tail = Block(end, block.address + block.size - end, block.free_list)
        _link(block.before, *(part for part in (head, gap, tail) if part.size), block.after)
        for part in (head, tail):
            if part.size:
                add_free(part)
        if isinstance(gap.after, _Gap):
            gaps.remove(gap.after)
            gap.absorb(gap.after)
        if isinstance(gap.before, _Gap):
            gap.before.absorb(gap)
        else:
            gaps.append(gap)
            gaps.sort(key=lambda each: each.address)


def _gap(address: int, size: int, free_list: FreeList) -> Block:
    gap = _Gap(address, size, free_list)
    gap.live = True
    return gap


def _link(*blocks: Block | None) -> None:
    for left, right in zip(blocks, blocks[1:], strict=False):  # noqa: RUF007
        if left:
            left.after = right
        if right:
            right.before = left


def _size_with_gap(block: Block) -> int:
    return block.size + (block.after.size if isinstance(block.after, _Gap) else 0)


def _unused_from(block: Block | None, enough: int) -> int:
    """The free and unmapped bytes in a row from this block on. It stops counting at `enough`."""
    total = 0
    while block and total < enough and (isinstance(block, _Gap) or not block.live):
        total, block = total + block.size, block.after
    return total
