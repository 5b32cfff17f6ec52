"""The allocator model alone: its rules, its invariants, and a stream of requests that a real GPU answered."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DATA

from orchestrator.prediction.allocator.addresses import Addresses
from orchestrator.prediction.allocator.caching import Allocator, CapExceeded
from orchestrator.prediction.allocator.expandable import ExpandableAllocator
from orchestrator.prediction.allocator.ledger import EMPTY_CACHE, fits
from orchestrator.units import MIB

KINDS = {"plain": Allocator, "expandable": ExpandableAllocator}
sizes = st.integers(0, 27).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))
# A size to allocate, the (wrapped) place of a live block to free, or None to empty the cache.
requests = st.lists(st.one_of(sizes, sizes, st.integers(-50, 0), st.none()), max_size=80)


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (11 * MIB - 512, 11 * MIB - 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),  # a rest of 1 MiB is not worth splitting off, and counts as allocated
    ],
)
def test_a_first_request(size, allocated, reserved):
    allocator = Allocator()
    allocator.allocate(size)
    assert (allocator.allocated, allocator.reserved) == (allocated, reserved)


def test_the_smallest_block_wins_and_then_the_newest_segment():
    allocator = Allocator()
    blocks = [allocator.allocate(size * MIB) for size in (30, 30, 40)]
    newer = blocks[1].address
    for block in blocks:
        allocator.free(block)
    assert allocator.allocate(25 * MIB).address == newer


def test_the_driver_fills_a_range_before_it_maps_a_lower_one():
    addresses = Addresses()
    first, second, third = (addresses.allocate(16 * MIB) for _ in range(3))
    assert (second - first, third - first) == (16 * MIB, -32 * MIB)
    addresses.free(first, 16 * MIB)
    addresses.free(second, 16 * MIB)
    assert addresses.allocate(20 * MIB) == first


def test_segments_go_above_the_older_ones_once_the_context_has_moved():
    addresses = Addresses()
    weights = addresses.allocate(512 * MIB)
    assert addresses.allocate(32 * MIB) < weights
    addresses.move_context()
    first, second = (addresses.allocate(128 * MIB) for _ in range(2))
    assert weights < first == second - 128 * MIB
    addresses.move_context()  # as a second checkpoint does
    assert addresses.allocate(128 * MIB) < weights


def test_the_cache_is_released_before_a_request_is_refused():
    log = [(1, 60 * MIB), (1, -60 * MIB), (2, 80 * MIB)]
    assert fits(log, uncapped := Allocator())
    assert uncapped.reserved == 140 * MIB
    assert fits(log, Allocator(80 * MIB))
    assert not fits(log, Allocator(79 * MIB))


def test_a_small_live_block_pins_its_segment_unless_segments_expand():
    log = [(1, 100 * MIB), (1, -100 * MIB), (2, 2 * MIB), EMPTY_CACHE, (3, 120 * MIB)]
    assert not fits(log, Allocator(150 * MIB))
    assert fits(log, ExpandableAllocator(150 * MIB))


@pytest.mark.parametrize("kind", KINDS)
@given(requests=requests, cap=st.none() | st.integers(40 * MIB, 600 * MIB))
def test_no_byte_is_lost_or_given_twice(kind, requests, cap):
    allocator, live = KINDS[kind](cap), []
    for request in requests:
        if request is None:
            allocator.release()
        elif request > 0:
            try:
                live.append(allocator.allocate(request))
                assert request <= live[-1].size < request + MIB + 512
            except CapExceeded as refusal:
                assert allocator.reserved + refusal.size > cap
        elif live:
            allocator.free(live.pop(request % len(live)))
        spans = sorted([(block.address, block.size) for block in live] + allocator.layout())
        assert all(start + size <= following for (start, size), (following, _) in zip(spans, spans[1:], strict=False))  # noqa: RUF007
        assert allocator.allocated == sum(block.size for block in live) <= allocator.peak_allocated
        assert allocator.reserved == sum(size for _, size in spans) <= allocator.peak_reserved
        assert kind == "expandable" or cap is None or allocator.reserved <= cap
    for block in live:
        allocator.free(block)
    allocator.release()
    assert allocator.allocated == allocator.reserved == 0


@pytest.mark.parametrize("kind", KINDS)
def test_it_answers_as_a_real_gpu_did(kind):
    recorded = json.loads((DATA / "allocator.json").read_text())
    allocator, blocks, refused = KINDS[kind](recorded["cap"]), {}, 0
    for number, (request, reserved, allocated) in enumerate(recorded[kind], 1):
        if request > 0:
            try:
                blocks[number] = allocator.allocate(request)
            except CapExceeded:
                refused += 1
        elif request:
            allocator.free(blocks.pop(-request))
        else:
            allocator.release()
        assert (allocator.reserved, allocator.allocated) == (reserved * 2 * MIB, allocated * 512), number
    assert refused
