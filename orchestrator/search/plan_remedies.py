"""When nothing fits: the setting that is nearest, and the single changes that would make it do."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..params import GivesUp, WithRanks
from ..protocol.cards import CARDS, DEFAULT_CARD, GpuSpec, cards_with_room, own_card
from ..protocol.task import WORLD_SIZE
from ..sweep.points import Point
from ..sweep.sizes import is_size
from ..sweep.wishes import Wishes
from .plan_choice import MEMORY, Choice, examples_in, judge, peak_of, stand_in
from .plan_climb import Climb
from .plan_space import batch_of, free_in
from .procedure import Steps, together

_UNLIMITED_BYTES = 2**44
_MOST_HALVINGS, _MOST_DOUBLINGS = 5, 6
_FAST_CARDS = ("h100", "h200", "b200")  # the slowest first


@dataclass
class Remedy:
    changes: dict[str, Any]
    choice: Choice


@dataclass
class Shortfall:
    nearest: Choice  # its result may be from a card with no limit
    remedies: list[Remedy]
    failed_remedies: list[Remedy]  # changes whose trial failed, so that their effect is unknown
    needed_bytes: int | None  # the lowest cap under which the nearest would run, if it ran out of memory


def find_shortfall(climbs: list[Climb], wishes: Wishes) -> Steps[Shortfall | None]:
    """None if no setting failed for its size."""
    leanest = [(first, climb) for climb in climbs for first in [c for c in climb.choices if c.too_large][:1]]
    if not leanest:
        return None
    roomiest = max(choice.point.cap or 0 for choice, _ in leanest)
    unknown = [choice.point for choice, _ in leanest if not choice.ran and choice.point.cap == roomiest]
    sized = yield from together(_without_limit(point, wishes) for point in unknown)
    sized += [choice for climb in climbs for choice in climb.choices]
    nearest = min((c for c in sized if c.ran and c.too_large), key=lambda c: c.load, default=leanest[0][0])
    named, capped = next((c.space.named, each) for c in climbs for each in c.choices if each.point is nearest.point)
    found = yield from together(_mildest(nearest.point, each, wishes) for each in _changes(nearest, named, wishes))
    remedies = [remedy for remedy in found if remedy and remedy.choice.ran]
    failed_remedies = [remedy for remedy in found if remedy and not remedy.choice.ran]
    return Shortfall(nearest, remedies, failed_remedies, capped.result.columns.needed_bytes)


def _without_limit(point: Point, wishes: Wishes) -> Steps[Choice]:
    like = (point.value("card") or DEFAULT_CARD).rpartition(":")[2]
    probe = stand_in(point)
    result = yield probe.changed(card=own_card("unlimited", _UNLIMITED_BYTES, like), memory_limit=None)
    return judge(point, result, wishes, is_estimate=probe is not point)


def _changes(nearest: Choice, named: frozenset[str], wishes: Wishes) -> Iterator[list[dict[str, Any]]]:
    """Lists of changes to one parameter, each from the mildest to the strongest."""
    point, task = nearest.point, nearest.point.task
    batch, ranks = batch_of(task)[0], point.world_size or 1
    for name, values in free_in(point, frozenset()).items():
        if name in named and point.value(name) in values[1:]:
            yield [{name: values[0]}]
    for name, value in point.params.items():
        marker = task.param(name).marker(GivesUp)
        if marker and marker.unasked and value is not None and value not in marker.prices:
            yield [{name: next(iter(marker.prices))}]
        elif type(value) is int and is_size(task, name, value) and not (name == batch and wishes.global_batch):
            most = value.bit_length() if name in examples_in(point) else _MOST_HALVINGS  # any batch does the same job
            yield [{name: value >> times} for times in range(1, most + 1) if value >> times]
    if spreading := [name for name, param in task.params.items() if param.has(WithRanks)]:
        counts = [ranks << times for times in range(1, _MOST_DOUBLINGS + 1)]
        free = free_in(point.changed(**{WORLD_SIZE: counts[0]}), named)
        leanest = {name: free[name][0] for name in spreading if name in free}
        yield [{WORLD_SIZE: count} | leanest | rest for count in counts for rest in _same_batch(point, count, wishes)]
    if nearest.shares.get(MEMORY, 0) > 1 and (peak := peak_of(nearest.result)):
        if point.cap == point.value("memory_limit"):
            yield [{"memory_limit": -(-int(peak / (1 - wishes.headroom) + 1) // 2**20) * 2**20}]
        else:
            yield [{"card": name} for name in cards_with_room(peak / (1 - wishes.headroom), ranks)[:2]]
    elif nearest.ran:  # it is only too slow
        bandwidth = GpuSpec.of(point.value("card")).bandwidth_gb_per_s
        yield [{"card": name} for name in _FAST_CARDS if CARDS[name].bandwidth_gb_per_s > bandwidth]


def _same_batch(point: Point, ranks: int, wishes: Wishes) -> list[dict[str, int]]:
    """What else must change for this many ranks to keep a fixed global batch. Empty if they cannot."""
    batch, marker = batch_of(point.task)
    if not (wishes.global_batch and batch and marker.accumulation):
        return [{}]
    count, rest = divmod(wishes.global_batch, point.value(batch) * ranks)
    return [] if rest else [{marker.accumulation: count}]


def _mildest(point: Point, changes: list[dict[str, Any]], wishes: Wishes) -> Steps[Remedy | None]:
    """By bisection. One that the task refuses counts as too strong. If none fits, returns one that failed, if any."""
    found, failed, low, high = None, None, 0, len(changes)
    while low < high:
        middle = (low + high - 1) // 2
        changed = point.changed(**changes[middle])
        probe = stand_in(changed)
        choice = judge(changed, (yield probe), wishes, is_estimate=probe is not changed)
        found = Remedy(changes[middle], choice) if choice.ran and not choice.too_large else found
        failed = Remedy(changes[middle], choice) if choice.is_inconclusive and not choice.ran else failed
        low, high = (middle + 1, high) if choice.too_large else (low, middle)
    return found or failed
