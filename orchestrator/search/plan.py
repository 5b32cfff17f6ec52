"""The search for the fastest or the cheapest settings that fit."""

from collections.abc import Iterable

from ..sweep.points import Point
from ..sweep.wishes import Wishes
from .plan_choice import Choice, judge, stand_in
from .plan_climb import Climb
from .plan_remedies import Shortfall, find_shortfall
from .plan_space import Space
from .procedure import Procedure, Steps, together

_USUAL_TOP = 5


def hourly_price(point: Point, wishes: Wishes) -> float | None:
    """Of all its GPUs."""
    price = wishes.price_of(point.value("card"))
    return price and price * (point.world_size or 1)


def ranked(choices: Iterable[Choice], wishes: Wishes, by_cost: bool) -> list[Choice]:
    """Those that will do, best first. Of two that are as good, the one that leaves more room comes first."""

    def merit(choice: Choice) -> tuple[float, float]:
        price = hourly_price(choice.point, wishes) if by_cost else None
        return -(choice.rate or 0) / (price or 1), choice.load

    return sorted((choice for choice in choices if choice.will_do), key=merit)


class PlanSearch(Procedure):
    def __init__(self, spaces: list[Space], wishes: Wishes) -> None:
        self._wishes = wishes
        self._climbs = [Climb(space, wishes) for space in spaces]
        self._confirmed: dict[str, Choice] = {}  # by trial_id
        self.best: list[Choice] = []
        """In order. Each has a result of its own."""
        self.shortfall: Shortfall | None = None
        super().__init__(self._run())

    @property
    def first_points(self) -> list[Point]:
        """Those that it asks for whatever the results."""
        firsts = (
            next(space.point(variant, rung) for variant in space.variants for rung in space.rungs_of(variant))
            for space in (climb.space for climb in self._climbs)
        )
        return list(map(stand_in, firsts))

    @property
    def by_space(self) -> list[tuple[Space, list[Choice]]]:
        """All that was tried."""
        return [
            (climb.space, [self._confirmed.get(choice.point.trial_id, choice) for choice in climb.choices])
            for climb in self._climbs
        ]

    def _run(self) -> Steps[None]:
        yield from together(climb.run() for climb in self._climbs)
        while estimates := [choice for choice in self._shortlist() if choice.is_estimate]:
            yield from together(self._confirm(choice.point) for choice in estimates)
        self.best = self._shortlist()
        if not self.best and not any(choice.is_inconclusive for _, choices in self.by_space for choice in choices):
            self.shortfall = yield from find_shortfall(self._climbs, self._wishes)

    def _confirm(self, point: Point) -> Steps[None]:
        self._confirmed[point.trial_id] = judge(point, (yield point), self._wishes)

    def _shortlist(self) -> list[Choice]:
        """The best few. Unless their number was given, also the best on each card and for each other listed value."""
        wishes, by_cost = self._wishes, self._wishes.by == "cost"
        spaces = [ranked(choices, wishes, by_cost) for _, choices in self.by_space]
        order = ranked({c.point.trial_id: c for choices in spaces for c in choices}.values(), wishes, by_cost)
        count = max(wishes.top or _USUAL_TOP, wishes.measure or 0)
        leaders = set() if wishes.top else {choices[0].point.trial_id for choices in spaces if choices}
        return [choice for place, choice in enumerate(order) if place < count or choice.point.trial_id in leaders]


class Measurements(Procedure):
    """Asks for each of the points, and judges it as the search does."""

    def __init__(self, points: list[Point], wishes: Wishes) -> None:
        self._wishes = wishes
        self.choices: list[Choice] = []
        super().__init__(self._run(points))

    def _run(self, points: list[Point]) -> Steps[None]:
        self.choices = yield from together(map(self._try, points))

    def _try(self, point: Point) -> Steps[Choice]:
        return judge(point, (yield point), self._wishes)
