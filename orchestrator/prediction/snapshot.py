"""Writes a prediction as a file for PyTorch's memory viewer, in the form of `torch.cuda.memory._snapshot()`."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..measure import lines
from ..measure.meter import SNAPSHOT_PROTOCOL
from ..measure.origins import Origin
from ..protocol.allocations import Kind, kind_label
from .allocator.caching import Allocator, Block
from .allocator.ledger import Entry, Ledger, spelt_out
from .allocator.passes import Pass

_MOST_ENTRIES = 300_000  # the latest; the viewer is slow with more


def dump(ledger: Ledger, kind_of: Callable[[Origin], Kind], oom: tuple[int, int] | None) -> bytes:
    """The log is replayed to learn each block's address. `oom` is where in the log it ends, and the refused size."""
    log = ledger.log[: oom[0]] if oom else ledger.log
    allocator = type(ledger.allocator)(ledger.allocator.cap)
    replay = Ledger(allocator, lambda _: setattr(allocator, "cap", None))
    start = _start_of_the_latest(log)
    replay.apply_all(log[:start])

    trace: list[dict[str, Any]] = []
    stacks: dict[object, list[dict[str, Any]]] = {}  # a pickle holds a shared one only once

    def frames(allocation_id: int) -> list[dict[str, Any]]:
        if not (origin := ledger.origins.get(allocation_id)):
            return []
        key = origin.line, kind_of(origin), origin.owner or (origin.place and origin.place.module)
        return stacks.get(key) or stacks.setdefault(key, [_frame(*key)])

    def note(action: str, address: int, size: int, stack: Sequence[object] = ()) -> None:
        entry = {"action": action, "addr": address, "size": size, "stream": 0, "frames": stack or []}
        trace.append(entry | {"time_us": len(trace)})

    allocator.on_segment = note
    for allocation_id, size in spelt_out(log[start:]):
        if size < 0 and (block := replay.blocks.get(allocation_id)):
            for action in ("free_requested", "free_completed"):
                note(action, block.address, -size, frames(allocation_id))
        replay.apply(allocation_id, size)
        if size > 0:
            note("alloc", replay.blocks[allocation_id].address, size, frames(allocation_id))
    if oom:
        allocator.release()  # as it does before it gives up
        free = max((allocator.cap or 0) - allocator.reserved, 0)
        trace.append({"action": "oom", "size": oom[1], "device_free": free, "stream": 0, "frames": []})

    owners = {block.address: allocation_id for allocation_id, block in replay.blocks.items()}

    def described(block: Block) -> dict[str, Any]:
        owner = owners.get(block.address, 0)
        requested = origin.size if (origin := ledger.origins.get(owner)) else block.size
        state = "active_allocated" if owner else "active_pending_free" if block.live else "inactive"
        sizes = {"size": block.size, "requested_size": requested}
        return {"address": block.address, **sizes, "state": state, "frames": frames(owner)}

    segments = list(_segments(allocator, list(replay.blocks.values()), described))
    return pickle.dumps({"segments": segments, "device_traces": [trace]}, SNAPSHOT_PROTOCOL)


def _start_of_the_latest(log: list[Entry]) -> int:
    count = 0
    for position in reversed(range(len(log))):
        count += len(entry.script.steps) if isinstance(entry := log[position], Pass) else 1
        if count > _MOST_ENTRIES:
            return position + 1
    return 0


def _frame(line: tuple[str, int] | None, kind: Kind, module: str | None) -> dict[str, Any]:
    """A block has one frame, whose name says what the block is."""
    path, _, number = lines.show(line or ("", 0)).rpartition(":")
    return {"filename": path, "line": int(number), "name": kind_label(kind) + (f" of {module}" if module else "")}


def _segments(
    allocator: Allocator, live: list[Block], described: Callable[[Block], dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    for blocks in allocator.segments(live):
        entries = [described(block) for block in blocks]
        active = [entry for entry in entries if entry["state"] != "inactive"]
        yield {
            "device": 0,
            "address": blocks[0].address,
            "total_size": sum(block.size for block in blocks),
            "allocated_size": sum(entry["size"] for entry in active if entry["state"] == "active_allocated"),
            "active_size": sum(entry["size"] for entry in active),
            "requested_size": sum(entry["requested_size"] for entry in active),
            "stream": 0,
            "segment_type": "small" if allocator.is_small(blocks[0]) else "large",
            "segment_pool_id": (0, 0),
            "frames": [],
            "blocks": entries,
        }
