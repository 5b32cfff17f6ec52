"""Tests a point against many rules of `exclude` at once."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

Rule = list[tuple[str, list[Any]]]
"""Names, each with the values that it may have. A dotted name reaches into a mapping. All of them must match."""


class Rules:
    """An index from each name and value to the rules that allow it. A set of rules is an integer, one bit a rule."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._all = (1 << len(rules)) - 1
        self._naming: dict[str, int] = defaultdict(int)
        self._allowing: dict[tuple[str, Hashable], int] = defaultdict(int)
        for number, rule in enumerate(rules):
            for name, values in rule:
                self._naming[name] |= 1 << number
                for value in values:
                    self._allowing[name, _hashable(value)] |= 1 << number

    def any_matches(self, params: dict[str, Any]) -> bool:
        matching = self._all
        for dotted, naming in self._naming.items():
            name, _, key = dotted.partition(".")
            value = (params.get(name) or {}).get(key) if key else params.get(name)
            matching &= ~naming | self._allowing.get((dotted, _hashable(value)), 0)
        return matching != 0


def _hashable(value: Any) -> Hashable:
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    return value
