"""Feeds allocations and frees to the allocator, and logs them so that they can be replayed."""

from collections.abc import Callable, Iterable, Sequence

from ...measure.origins import Origin
from .caching import Allocator, Block, CapExceeded
from .passes import Allocation, Pass
from .shortcut import Shortcut

Entry = Allocation | Pass

# An entry of no bytes stands for something else that the allocator is told. With an allocation's id, it says that a
# second stream uses that block.
EMPTY_CACHE: Allocation = (0, 0)
SYNCHRONIZE: Allocation = (-1, 0)
MOVE_CONTEXT: Allocation = (-(2**31), 0)  # below every stream's entry


def stream_entry(stream: int) -> Allocation:
    """Later requests come from this stream."""
    return -2 - stream, 0


def only_allocates(entries: Iterable[Allocation]) -> bool:
    """Whether each entry is an allocation or a free."""
    return all(size for _, size in entries)


def fits(log: Iterable[Entry], allocator: Allocator) -> bool:
    """Whether this allocator can serve a whole log."""

    def give_up(size: int) -> None:
        raise CapExceeded(size)

    try:
        Ledger(allocator, give_up).apply_all(log)
    except CapExceeded:
        return False
    return True


def spelt_out(log: Iterable[Entry]) -> list[Allocation]:
    """A log with each pass replaced by its allocations and frees."""
    entries: list[Allocation] = []
    for entry in log:
        if isinstance(entry, Pass):
            entries += entry.entries()
        else:
            entries.append(entry)
    return entries


class Ledger:
    """Gives each allocation an id, by which it is freed."""

    def __init__(self, allocator: Allocator, on_cap_exceeded: Callable[[int], None]) -> None:
        """`on_cap_exceeded` gets the size of a refused segment. It must raise an exception, or else raise the cap."""
        self.allocator, self.on_cap_exceeded = allocator, on_cap_exceeded
        self.log: list[Entry] = []
        self.hooks: list[tuple[int, Callable[[], None]]] = []
        """Functions that were called at these positions in the log, and that a replay must call again."""
        self.columns: dict[int, str] = {}
        """The column of the breakdown that an allocation was seen to count in, by its id."""
        self.replayed: dict[int, int] = {}
        """The sizes, by id, of the allocations with a column that step replay makes. No tensor holds them."""
        self.origins: dict[int, Origin] = {}
        """By allocation id. Those of a leap's passes have none."""
        self.new_origin: Callable[[int], Origin] = lambda size: Origin(size, None)
        self.latest_pass: Pass | None = None
        self.count = 0
        """How many allocations the allocator has served."""
        self.blocks: dict[int, Block] = {}
        """The live blocks, by allocation id."""
        self.dead: list[int] = []
        """Ids that `free_dead` will free. A destructor can interrupt the allocator, so it only appends here."""
        self.withheld: list[Allocation] | None = None
        """While this is a list, allocations and frees go into it, and neither to the allocator nor to the log."""
        self.readings = 0
        """How often the allocator's figures have been read. They are out of date while entries are withheld."""
        self.aliases: dict[int, int] = {}
        """For a tensor whose block was allocated by a replay: the id that the tensor holds -> the id of that block."""
        self.logs_every_step_until = 0
        """Up to this `count`, steps that change nothing under this cap are logged too, to be tried under another."""
        self._sizes: dict[int, int] = {}
        self._used_by_two_streams: set[int] = set()
        self._last_id = 0
        self._shortcut = Shortcut(allocator, self.blocks)

    def replace_allocator(self, allocator: Allocator) -> None:
        """Use another allocator from now on. No block may be live."""
        self.allocator, self._shortcut = allocator, Shortcut(allocator, self.blocks)

    def new_id(self, count: int = 1) -> int:
        """The first of `count` ids in a row."""
        self._last_id += count
        return self._last_id - count + 1

    def position(self) -> int:
        """Where the next entry goes: in `withheld` if there is one, and otherwise in the log."""
        return len(self.log if self.withheld is None else self.withheld)

    def allocate(self, size: int) -> int:
        """Returns the allocation's id. Zero bytes allocate nothing, and have the id 0."""
        if not size:
            return 0
        self._last_id = allocation_id = self._last_id + 1
        self.apply(allocation_id, size)
        self._sizes[allocation_id] = size
        self.origins[allocation_id] = self.new_origin(size)
        return allocation_id

    def free(self, allocation_id: int) -> None:
        if allocation_id:
            self.apply(allocation_id, -self._sizes.pop(allocation_id))

    def stand_in(self, held_id: int, block_id: int) -> None:
        """From now on, the block of the tensor that holds `held_id` is one that a replay allocated as `block_id`."""
        self.aliases[held_id] = block_id
        self.origins[block_id] = self.origins[held_id]

    def record_stream(self, allocation_id: int, stream: int) -> bool:
        """Note that this stream uses a block. Returns whether that matters, as the block is another stream's."""
        block = self.blocks.get(self.aliases.get(allocation_id, allocation_id))
        if matters := block is not None and not self.allocator.is_of_stream(block, stream):
            self.apply(allocation_id, 0)
        return matters

    def free_dead(self) -> None:
        dead = self.dead
        while dead:  # the garbage collector may add more meanwhile
            count = len(dead)
            for allocation_id in dead[:count]:
                self.apply(allocation_id, -self._sizes.pop(allocation_id))
            del dead[:count]

    def apply(self, allocation_id: int, size: int) -> None:
        """Hand one entry to the allocator, and log it."""
        if self.withheld is not None:
            self.withheld.append((allocation_id, size))
            return
        if size > 0:
            try:
                self.blocks[allocation_id] = self.allocator.allocate(size)
            except CapExceeded as refusal:
                self.on_cap_exceeded(refusal.size)
                self.apply(allocation_id, size)
                return
            self.count += 1
        elif size:
            allocation_id = self.aliases.pop(allocation_id, allocation_id)
            block = self.blocks.pop(allocation_id, None)
            if block is None:  # its allocation was withheld, and memory ran out before it was given a block
                return
            if allocation_id in self._used_by_two_streams:
                self._used_by_two_streams.remove(allocation_id)
                self.allocator.free_later(block)
            else:
                self.allocator.free(block)
        elif allocation_id > 0:
            allocation_id = self.aliases.get(allocation_id, allocation_id)
            self._used_by_two_streams.add(allocation_id)
        elif (allocation_id, size) == EMPTY_CACHE:
            self.allocator.release()
        elif (allocation_id, size) == SYNCHRONIZE:
            self.allocator.synchronize()
        elif (allocation_id, size) == MOVE_CONTEXT:
            self.allocator.move_context()
        else:
            self.allocator.use_stream(stream_entry(0)[0] - allocation_id)
        self.log.append((allocation_id, size))

    def apply_all(self, entries: Iterable[Entry]) -> None:
        apply = self.apply
        for entry in entries:
            if type(entry) is Pass:
                self.apply_pass(entry)
            else:
                apply(*entry)

    def apply_pass(self, each: Pass) -> None:
        self.latest_pass = each
        if self._shortcut.serve(each):
            self.count += each.script.allocations
        else:
            self._apply_in_full(each)
        self.log.append(each)

    def _apply_in_full(self, each: Pass) -> None:
        start, entries = len(self.log), each.entries()
        try:
            self.apply_all(entries)
        except BaseException:  # memory ran out, and no tensor holds these blocks, so nothing else would free them
            self.apply_all((allocation_id, -abs(size)) for allocation_id, size in entries)
            raise
        del self.log[start:]


class LogSpan:
    """A part of a log, such as one training step or one token."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self.survivors: dict[int, int] = {}
        """The sizes, by id, of what the span allocated and did not free."""
        self.freed_older: dict[int, int] = {}
        """The sizes, by id, of what was allocated before the span and freed in it."""
        for entry in entries:
            for allocation_id, size in entry.balance() if isinstance(entry, Pass) else (entry,):
                if size > 0:
                    self.survivors[allocation_id] = size
                elif size and self.survivors.pop(allocation_id, None) is None:
                    self.freed_older[allocation_id] = -size
