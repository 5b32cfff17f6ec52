"""Predicted times for several cards, since one trace may answer for them all."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from .cards import GpuSpec


class CardTimes(NamedTuple):
    """What a row says of its step on one card, beside the step's length."""

    device_s: float
    bound: str
    warnings: tuple[str, ...]


def _on_each_card(operate: Callable[[float, float], float], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "ByCard", other: object) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        pairs = {gpu: (own, on_card(other, gpu)) for gpu, own in self.cards.items()}
        return ByCard({gpu: operate(*(pair[::-1] if reflected else pair)) for gpu, pair in pairs.items()})

    return method


class ByCard(float):
    """The first card's figure, which carries the others' through a task's arithmetic."""

    cards: dict[GpuSpec, float]

    def __new__(cls, cards: dict[GpuSpec, float]) -> Self:
        made = super().__new__(cls, next(iter(cards.values())))
        made.cards = cards
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return ByCard, (self.cards,)

    __add__ = __radd__ = _on_each_card(operator.add)
    __mul__ = __rmul__ = _on_each_card(operator.mul)
    __sub__, __rsub__ = _on_each_card(operator.sub), _on_each_card(operator.sub, reflected=True)
    __truediv__, __rtruediv__ = _on_each_card(operator.truediv), _on_each_card(operator.truediv, reflected=True)

    def __round__(self, digits: Any = None) -> Any:
        return (
            ByCard({gpu: round(each, digits or 0) for gpu, each in self.cards.items()})
            if digits
            else round(float(self))
        )


def on_card(value: Any, gpu: GpuSpec) -> Any:
    return value.cards[gpu] if isinstance(value, ByCard) else value
