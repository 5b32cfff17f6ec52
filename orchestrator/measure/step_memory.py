"""Samples the memory of each kind over one step, for the report's chart."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from ..protocol.allocations import Kind, StepMemory
from .grouping import round_up
from .origins import Journal, Origin

_MOMENTS = 60


def sample(
    journals: Sequence[tuple[str | None, Journal]], anchor: Journal, kind_of: Callable[[Origin], Kind], granularity: int
) -> StepMemory | None:
    """The step is cut into stretches with as many events each, and each is shown at its highest moment.

    `journals` are the step's, each with its stage. `anchor` is the one of them that knows its live blocks.
    """
    sizes = Counter[Kind]()
    for origin in map(anchor.origin, anchor.live):
        sizes[kind_of(origin)] += round_up(origin.size, granularity)
    changes: list[tuple[Kind, int]] = []
    stages: list[str | None] = []
    for stage, journal in journals:
        changes += [
            (kind_of(journal.origin(key)), round_up(size, granularity) if size > 0 else -round_up(-size, granularity))
            for key, size in journal.events
        ]
        stages += [stage] * len(journal.events)
        if journal is anchor:  # so far back, these are the sizes at the step's start
            for kind, size in changes:
                sizes[kind] -= size
    if not changes:
        return None

    levels = list(accumulate(size for _, size in changes))
    count = min(_MOMENTS, len(changes))
    edges = [len(changes) * n // count for n in range(count + 1)]
    moments = [max(range(start, end), key=levels.__getitem__) for start, end in pairwise(edges)]
    samples = []
    for previous, moment in pairwise([-1, *moments]):
        for kind, size in changes[previous + 1 : moment + 1]:
            sizes[kind] += size
        samples.append(sizes.copy())
    present = [kind for kind in Kind if any(each[kind] for each in samples)]
    return StepMemory(
        [stages[moment] for moment in moments], {str(kind): [each[kind] for each in samples] for kind in present}
    )
