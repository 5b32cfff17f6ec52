"""A plan's answer: its choices as a table, and what must be said beside them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from ..params import GivesUp
from ..protocol.cards import is_really
from ..results.tables import Results
from ..search.plan import hourly_price, ranked
from ..search.plan_choice import TOKENS_PER_S, Choice
from ..search.plan_remedies import Shortfall
from ..search.plan_space import Space, batch_of
from ..sweep.points import Point
from ..sweep.wishes import Wishes

_OWN = (
    *("step_s", "device_s", "bound", "peak_allocated_bytes", "peak_reserved_bytes", "cap_bytes"),
    *("source", "gpu_name", "warnings", "trial_id", "row_id"),
)


@dataclass
class Ranking:
    """Choices of one source, best first."""

    choices: list[Choice]
    frame: pl.DataFrame
    names: dict[str, str]  # what the plan's own columns are called in the frame, where a task may have taken a name


@dataclass
class Plan:
    wishes: Wishes
    folder: Path
    task: str  # as it stands in that folder
    tried: list[tuple[Space, list[Choice]]]  # by prediction
    predicted: Ranking
    shortfall: Shortfall | None
    left_out: list[Space]  # in which no setting makes up the global batch
    measured: Ranking | None = None
    rejected: list[Choice] = field(default_factory=list)  # predicted to do, and measured not to

    @property
    def answer(self) -> Ranking:
        return self.measured or self.predicted

    @property
    def succeeded(self) -> bool:
        """That nothing fits is an answer. A trial that failed is not, nor is one that could not be judged."""
        every = [*(choice for _, own in self.tried for choice in own), *self.rejected]
        return not any(choice.is_inconclusive for choice in every)


def given_up(point: Point, named: frozenset[str]) -> list[str]:
    markers = ((name, param.marker(GivesUp)) for name, param in point.task.params.items() if name in named)
    return [m.prices[point.value(name)] for name, m in markers if m and point.value(name) in list(m.prices)]


def ran_on_its_card(choice: Choice) -> bool:
    """A card that another GPU stands in for lends it its capacity, but neither its speed nor its price."""
    columns, card = choice.result.columns, choice.point.value("card")
    return columns.source == "predicted" or is_really(card, columns.gpu_name, columns.gpu_total_bytes)


def rank_measured(choices: list[Choice], wishes: Wishes) -> list[Choice]:
    """By cost only where every cost is known."""
    by_cost = wishes.by == "cost" and all(ran_on_its_card(choice) for choice in choices if choice.will_do)
    return ranked(choices, wishes, by_cost)[: wishes.top]


def tabulate(
    choices: list[Choice], tried: list[tuple[Space, list[Choice]]], results: Results, wishes: Wishes
) -> Ranking:
    named = {choice.point.trial_id: space.named for space, own in tried for choice in own}
    params = list(dict.fromkeys(name for space, _ in tried for name in space.base.params if name in results.params))
    metrics = list(dict.fromkeys(name for choice in choices for name in choice.result.metrics))
    rows = pl.DataFrame({"row_id": [choice.result.columns.row_id for choice in choices]}, {"row_id": pl.String})
    trials = rows.join(results.trials, on="row_id", maintain_order="left")
    batch, marker = batch_of(tried[0][0].base.task)

    def hours(choice: Choice, tokens: float | None = wishes.tokens) -> float | None:
        return tokens / choice.rate / 3600 if tokens and choice.rate and choice.rate_name == TOKENS_PER_S else None

    def cost(choice: Choice, time: float | None) -> float | None:
        price = hourly_price(choice.point, wishes) if ran_on_its_card(choice) else None
        return price * time if price and time else None

    figures: dict[str, Callable[[Choice], float | None]] = {
        "hours": hours,
        "cost": lambda choice: cost(choice, hours(choice)),
        "cost_per_million": lambda choice: cost(choice, choice.rate and 1e6 / choice.rate / 3600),
    }
    rate_name = choices[0].rate_name if choices else TOKENS_PER_S
    ours = {} if rate_name in metrics else {rate_name: pl.Series([c.rate for c in choices], dtype=pl.Float64)}
    ours |= {name: pl.Series(list(map(figure, choices)), dtype=pl.Float64) for name, figure in figures.items()}
    losses = [", ".join(given_up(choice.point, named[choice.point.trial_id])) or None for choice in choices]
    ours["gave_up"] = pl.Series(losses, dtype=pl.String)
    if batch and marker.accumulation:
        totals = [
            c.point.value(batch) * c.point.value(marker.accumulation) * (c.point.world_size or 1) for c in choices
        ]
        ours["global_batch"] = pl.Series(totals, dtype=pl.Int64)
    names = {name: f"_{name}" if name in (*params, *metrics) else name for name in ours}
    names |= {name: results.own(name) for name in _OWN if results.own(name) in trials.columns}
    frame = trials.select(
        "task",
        *params,
        *(name for name in metrics if name in results.metrics and name not in params),
        *(series.alias(names[name]) for name, series in ours.items()),
        *(names[name] for name in _OWN if name in names),
    )
    return Ranking(choices, frame, names)
