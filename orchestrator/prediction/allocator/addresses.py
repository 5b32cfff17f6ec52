"""Where the driver puts a new segment. It matters because the allocator takes the lower of two equal free blocks.

The driver maps ranges of whole 32 MiB, from the top of the address space down, and maps a new one only for a segment
that fits in no range it has. Neither this nor the size is in PyTorch's source: both were read off the addresses
that cudaMalloc returned on an H200. Real addresses also depend on what else a process maps.
"""

from bisect import bisect_left, insort

from ...units import MIB
from ..rounding import round_up

_UNIT = 32 * MIB
_TOP = 1 << 62
# The CUDA context has a range of its own, above all of ours. About when the first kernel runs it moves out, and
# libraries put their buffers at the start. On an H100 that leaves this much at the end.
_CONTEXT_RANGE, _LEFT_BY_CONTEXT = 416 * MIB, 332 * MIB

Spans = list[tuple[int, int]]  # (address, size), in order


class Addresses:
    def __init__(self) -> None:
        self._unmapped: Spans = [(0, _TOP)]
        self._ranges: Spans = []
        self._holes: Spans = []  # the unused parts of the ranges
        self._held_by_context = [(_end(self._map(_CONTEXT_RANGE)) - _LEFT_BY_CONTEXT, _LEFT_BY_CONTEXT)]

    def move_context(self) -> None:
        """The next segments go where it was, so they lie above the older ones. It moves only once."""
        if self._held_by_context:
            self.free(*self._held_by_context.pop())

    def allocate(self, size: int) -> int:
        hole = next((hole for hole in self._holes if hole[1] >= size), None)
        if hole:
            self._holes.remove(hole)
        address, room = hole or self._map(round_up(size, _UNIT))
        if room > size:
            insort(self._holes, (address + size, room - size))
        return address

    def free(self, address: int, size: int) -> None:
        whole = self._ranges[bisect_left(self._ranges, (address + 1,)) - 1]
        if _join(self._holes, address, size, within=whole) == whole:  # the range is now empty
            self._holes.remove(whole)
            self._ranges.remove(whole)
            _join(self._unmapped, *whole, within=(0, _TOP))

    def _map(self, size: int) -> tuple[int, int]:
        start, room = gap = next(gap for gap in reversed(self._unmapped) if gap[1] >= size)
        self._unmapped.remove(gap)
        if room > size:
            insort(self._unmapped, (start, room - size))
        insort(self._ranges, made := (start + room - size, size))
        return made


def _end(span: tuple[int, int]) -> int:
    return span[0] + span[1]


def _join(spans: Spans, start: int, size: int, within: tuple[int, int]) -> tuple[int, int]:
    """Add a span, merged with those that touch it inside `within`, and return the result."""
    index, end = bisect_left(spans, (start,)), start + size
    if end < _end(within) and index < len(spans) and spans[index][0] == end:
        end = _end(spans.pop(index))
    if start > within[0] and index and _end(spans[index - 1]) == start:
        start = spans.pop(index - 1)[0]
    insort(spans, (start, end - start))
    return start, end - start
