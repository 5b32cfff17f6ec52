"""What a plan is asked for, checked. None of this is part of a point."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..errors import InputError
from ..protocol.task import COMMON, Type
from ..units import parse_share
from .coerce import Mismatch, coerce

_COUNT = Type("int", bounds=(("ge", 1),))
_TIME = Type("seconds", bounds=(("gt", 0),))
_AMOUNT = Type("float", bounds=(("gt", 0), ("lt", math.inf)))
_TYPES = {
    "by": Type("choice", choices=("speed", "cost")),
    **dict.fromkeys(("top", "measure", "global_batch"), _COUNT),
    **dict.fromkeys(("max_latency", "max_first_token"), _TIME),
}
_POWERS = {"k": 3, "m": 6, "b": 9, "g": 9, "t": 12}


@dataclass(frozen=True)
class Wishes:
    by: Literal["speed", "cost"] = "speed"
    tokens: float | None = None
    price: dict[str, float] = field(default_factory=dict)  # by card, for one GPU and one hour
    headroom: float = 0.05
    top: int | None = None
    measure: int | None = None
    global_batch: int | None = None
    max_latency: float | None = None
    max_first_token: float | None = None

    @property
    def time_limits(self) -> dict[str, float]:
        """By the column that each bounds."""
        limits = {"step_s": self.max_latency, "first_token_s": self.max_first_token}
        return {name: limit for name, limit in limits.items() if limit}

    def price_of(self, card: str | None) -> float | None:
        return self.price.get(card_name(card)) if card else None


def card_name(card: str) -> str:
    """A user's own card goes by its name alone."""
    return card.partition(":")[0]


def read_wishes(given: Mapping[str, Any]) -> Wishes:
    readers = {"tokens": _tokens, "price": _prices, "headroom": _headroom}
    values: dict[str, Any] = {}
    for name, value in given.items():
        if value is not None:
            try:
                values[name] = readers[name](value) if name in readers else coerce(value, _TYPES[name])
            except Mismatch as problem:
                raise InputError(f"--{name.replace('_', '-')}: {problem}") from None
    return Wishes(**values)


def _tokens(value: Any) -> float:
    """Data sets are counted in powers of ten, unlike lengths."""
    short = re.fullmatch(r"(\d+\.?\d*|\.\d+) *([kmbgt])", str(value).strip().lower())
    return float(coerce(f"{short[1]}e{_POWERS[short[2]]}" if short else value, _AMOUNT))


def _headroom(value: Any) -> float:
    share = parse_share(str(value))
    if share is None or share >= 1:
        raise Mismatch(f"'{value}' is not a share of the memory; write it as 5%")
    return share


def _prices(given: Any) -> dict[str, float]:
    """A mapping, or the words of a command line."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        words = given if isinstance(given, list | tuple) else [given]
        pairs = [piece.partition("=")[::2] for word in words for piece in str(word).split(",")]
    prices = {}
    for card, price in pairs:
        if not card or price == "":
            raise Mismatch("write a card and its price for one GPU and one hour, as in h100=2.5")
        try:
            name = card_name(coerce(card, COMMON["card"].type) or card)
        except Mismatch:  # it may be the name of a user's own
            name = card
        if name in prices:
            raise Mismatch(f"{name} is given twice")
        prices[name] = coerce(price, _AMOUNT)
    return prices
