"""The origins of predicted blocks. The ledger holds them, by allocation id."""

from collections.abc import Callable, Hashable, Iterable, Mapping

from torch import Tensor

from ..measure.origin_log import OriginLog, Seen, sightings
from ..measure.origins import Blocks, Journal, Origin, Phase, Place
from ..protocol.allocations import KIND_OF_COLUMN
from .allocator.ledger import Entry
from .allocator.passes import Pass
from .tracing.storage import record_of
from .tracing.tracer import Tracer

_IN_A_PASS = Place(Phase.FORWARD)


class PredictedOriginLog(OriginLog):
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._ledger = tracer, tracer.ledger
        self._ledger.new_origin = self.new_origin
        self._taken = 0  # a position in the ledger's log

    def note(self, seen: Iterable[Seen]) -> None:
        self._tracer.settle_output()
        origins: Mapping[Hashable, Origin] = self._ledger.origins  # type: ignore[assignment]
        for allocation_id, sighting in sightings(seen, _allocation_id):
            origins[allocation_id].learn(sighting)

    def take(self, with_live: bool) -> Callable[[], Journal]:
        self._tracer.flush()
        ledger = self._ledger
        entries, self._taken = ledger.log[self._taken :], len(ledger.log)
        live = self._live() if with_live else {}
        return lambda: self._journal(entries, live)

    def note_oom(self) -> None:
        allocator, live, latest = self._ledger.allocator, self._live(), self._ledger.latest_pass
        cached = allocator.reserved - allocator.allocated

        def blocks() -> Blocks:
            origin = self._journal([latest] if latest else [], live).origin
            return Blocks([(origin(allocation_id), size) for allocation_id, size in live.items()], cached)

        self.at_oom = blocks

    def _live(self) -> dict[Hashable, int]:
        return {allocation_id: block.size for allocation_id, block in self._ledger.blocks.items()}

    def _journal(self, entries: list[Entry], live: dict[Hashable, int]) -> Journal:
        """Without the temporaries of a leap's passes. The pass that is traced after a leap has larger ones."""
        events: list[tuple[Hashable, int]] = []
        untraced: dict[Hashable, Origin] = {}
        for entry in entries:
            if isinstance(entry, Pass):
                events += (balance := entry.balance())
                kinds = {allocation_id: KIND_OF_COLUMN[column] for column, allocation_id, _ in entry.named()}
                untraced |= {each: Origin(abs(size), _IN_A_PASS, kind=kinds.get(each)) for each, size in balance}
            elif entry[1]:
                events.append(entry)
        traced: Mapping[Hashable, Origin] = self._ledger.origins  # type: ignore[assignment]
        return Journal(
            events, live, lambda each: traced.get(each) or untraced.get(each) or Origin(live.get(each, 0), _IN_A_PASS)
        )


def _allocation_id(tensor: Tensor) -> int | None:
    return record.allocation_id if (record := record_of(tensor)) else None
