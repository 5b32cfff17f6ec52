"""Turns the blocks that were alive at one moment into the rows of `allocations`."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from functools import cache
from itertools import accumulate

from ..protocol.allocations import KIND_OF_COLUMN, AllocationGroup, Kind
from ..protocol.columns import Columns
from ..protocol.messages import storable
from ..units import MIB
from . import lines
from .origins import Journal, Origin, Phase

_MOST_GROUPS = 100  # smaller ones are added up by kind
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
# A loader or an optimizer makes these, and its line says nothing about them.
_LASTING = {Kind.WEIGHTS, Kind.GATHERED_WEIGHTS, Kind.GRADIENTS, Kind.OPTIMIZER_STATE, Kind.KV_CACHE, Kind.WORKSPACE}

_Key = tuple[str, str | None, str | None, str | None, str | None]  # a group's fields, without its count and bytes


class Kinds:
    def __init__(self, heads: Iterable[tuple[str, int]]) -> None:
        """Logits are as wide as a head, and are made by it, by a module around it, or outside the model."""
        self._of_logits: set[tuple[str | None, int]] = set()
        for path, width in heads:
            parts = path.split(".")
            self._of_logits |= {(None, width), *((".".join(parts[:n]), width) for n in range(len(parts) + 1))}

    def of(self, origin: Origin) -> Kind:
        if origin.kind not in (None, Kind.SAVED):
            return origin.kind
        place, shape = origin.place, origin.shape
        is_as_wide = place and shape and len(shape) > 1 and (place.module, shape[-1]) in self._of_logits
        if is_as_wide and place and place.phase is not Phase.UPDATE:
            return Kind.LOGITS
        return origin.kind or (place.phase.value if place else Kind.UNKNOWN)


def round_up(size: int, granularity: int) -> int:
    return size + -size % granularity


def alive_at_peak(journal: Journal, granularity: int) -> tuple[list[tuple[Origin, int]], int]:
    """The blocks at the journal's highest point, and the most by which their sizes may fall short.

    Of a block that has been freed since, only the request is known. The allocator may have given it up to 1 MiB more.
    """
    levels = [0, *accumulate(size for _, size in journal.events)]
    alive: dict[Hashable, int] = dict(journal.live)
    freed: set[Hashable] = set()
    for key, size in reversed(journal.events[levels.index(max(levels)) :]):
        if size > 0:
            alive.pop(key, None)
        else:
            alive[key] = round_up(-size, granularity)
            freed.add(key)
    may_be_padded = sum(alive.get(key, 0) > MIB for key in freed) if granularity > 1 else 0
    return [(journal.origin(key), size) for key, size in alive.items()], may_be_padded * MIB


def group(blocks: Iterable[tuple[Origin, int]], kinds: Kinds, rest: Mapping[Kind, int]) -> list[AllocationGroup]:
    """Largest first. `rest` has the bytes that are in no block."""
    sizes, counts = Counter[_Key](), Counter[_Key]()
    for origin, size in blocks:
        sizes[key := _key(origin, kinds.of(origin))] += size
        counts[key] += 1
    for key in sorted(sizes, key=lambda key: (-sizes[key], repr(key)))[_MOST_GROUPS:]:
        if key != (plain := _only(key[0])):
            sizes[plain] += sizes.pop(key)
            counts[plain] += counts.pop(key)
    sizes.update({_only(kind): size for kind, size in rest.items() if size})
    groups = [AllocationGroup(*key, counts.get(key), size) for key, size in sizes.items()]
    return sorted(groups, key=lambda each: (-each.bytes, repr(each)))


def of_columns(figures: Columns) -> list[AllocationGroup]:
    """What the breakdown's columns say of the peak."""
    sizes = Counter[Kind]()
    for column, kind in KIND_OF_COLUMN.items():
        sizes[kind] += getattr(figures, column) or 0
    sizes[Kind.UNKNOWN] = (figures.peak_allocated_bytes or 0) - sizes.total()
    return group((), Kinds(()), sizes)


def _only(kind: str) -> _Key:
    return str(kind), None, None, None, None


def _key(origin: Origin, kind: Kind) -> _Key:
    module, line = origin.owner, None
    if kind not in _LASTING:
        module, line = origin.place and origin.place.module, origin.line
    shape = None if origin.shape is None else str(list(origin.shape))
    dtype = None if origin.dtype is None else str(origin.dtype).removeprefix("torch.")
    return str(kind), _folded(module) if module else None, line and storable(lines.show(line)), shape, dtype


@cache
def _folded(module: str) -> str:
    """`layers.7.mlp` becomes `layers.*.mlp`."""
    return storable(_LAYER_NUMBER.sub("*", module))
