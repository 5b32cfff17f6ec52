"""How a meter keeps an Origin for each of its blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator

import torch
from torch import Tensor

from ..protocol.allocations import Kind
from . import lines, sharding
from .origins import Blocks, Journal, Origin, Place, Sighting

Seen = tuple[Tensor, Kind | None, str | None]  # a tensor, with a Sighting's kind and owner

WINDOW_ALLOCATIONS = 100_000
"""A history is closed once it is this long, so that decoding thousands of tokens never overflows it."""


class OriginLog(ABC):
    place: Place | None = None
    """Where the blocks that are allocated now are made. None while nothing watches the task."""
    slows_the_task = False
    """True where the task runs at its real speed otherwise, so that it is watched in its warm-up steps alone."""
    at_oom: Callable[[], Blocks] | None = None
    """What was alive at the latest out-of-memory error that was watched. Call `take` first."""

    @abstractmethod
    def note(self, seen: Iterable[Seen]) -> None:
        """Learn what these tensors' blocks hold."""

    @abstractmethod
    def take(self, with_live: bool) -> Callable[[], Journal] | None:
        """A way to get the journal since the last call; None if part of it is lost."""

    def move(self, place: Place | None, seen: Iterable[Seen] = ()) -> None:
        """`note`, and go on in another place."""
        self.note(seen)
        self.place = place

    def is_full(self) -> bool:
        """Whether the journal should be taken before it grows further."""
        return False

    def find_workspaces(self, origins: Iterable[Origin]) -> None:  # noqa: B027
        """At the trial's end: mark those that are a library's workspace, unless that was known as they were made."""

    def new_origin(self, size: int) -> Origin:
        """For a block that the running code is allocating."""
        if (place := self.place) is None:
            return Origin(size, None)
        if place.line:
            return Origin(size, place, place.line)
        return Origin(size, place, *lines.find(lines.running(), in_module=place.module is not None))


def sightings(seen: Iterable[Seen], key_of: Callable[[Tensor], Hashable]) -> list[tuple[Hashable, Sighting]]:
    """For each tensor that `key_of` knows."""
    with torch._C.DisableTorchFunction():
        return list(_sightings(seen, key_of))


def _sightings(seen: Iterable[Seen], key_of: Callable[[Tensor], Hashable]) -> Iterator[tuple[Hashable, Sighting]]:
    for whole, kind, owner in seen:
        tensor = sharding.local(whole)
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # a wrapper's storage holds nothing
            continue
        try:
            if key := key_of(tensor):
                yield key, Sighting(tensor.nbytes, tensor.shape, tensor.dtype, kind, owner)
        except RuntimeError:  # it has no storage or no plain shape: it is sparse, nested, or inside `vmap`
            continue
