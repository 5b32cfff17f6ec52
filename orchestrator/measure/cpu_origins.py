"""The origins of a CPU's blocks. Its meter sees each one being made."""

from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor

from .origin_log import WINDOW_ALLOCATIONS, OriginLog, Seen, sightings
from .origins import Blocks, Journal, Origin, its_own_key
from .sharding import local

_MOST_EVENTS = 10 * WINDOW_ALLOCATIONS


class CpuOriginLog(OriginLog):
    def __init__(self, address: Callable[[Tensor], int | None]) -> None:
        self._address = address
        self._live: dict[Hashable, Origin] = {}  # by address
        self._events: list[tuple[Hashable, int]] = []

    def add(self, address: int, size: int, tensor: Tensor | None) -> None:
        self._live[address] = origin = self.new_origin(size)
        if tensor is not None and not tensor.is_nested:
            with torch._C.DisableTorchFunction():
                if (tensor := local(tensor)).nbytes == size:
                    origin.shape, origin.dtype = tensor.shape, tensor.dtype
        self._add_event(origin, size)

    def remove(self, address: int) -> None:
        origin = self._live.pop(address)
        self._add_event(origin, -origin.size)

    def note_oom(self) -> None:
        blocks = Blocks([(origin, origin.size) for origin in list(self._live.values())])
        self.at_oom = (lambda: blocks) if self.place else None

    def note(self, seen: Iterable[Seen]) -> None:
        for address, sighting in sightings(seen, self._address):
            if origin := self._live.get(address):
                origin.learn(sighting)

    def is_full(self) -> bool:
        return len(self._events) > 2 * WINDOW_ALLOCATIONS

    def take(self, with_live: bool) -> Callable[[], Journal] | None:
        events, self._events = self._events, []
        origins = list(self._live.values()) if with_live else []
        journal = Journal(events, {origin: origin.size for origin in origins}, its_own_key)
        return (lambda: journal) if len(events) < _MOST_EVENTS else None

    def _add_event(self, origin: Origin, size: int) -> None:
        if self.place and len(self._events) < _MOST_EVENTS:
            self._events.append((origin, size))
