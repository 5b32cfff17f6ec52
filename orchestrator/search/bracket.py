"""What a search knows for certain: the highest value that fitted, and the lowest that did not."""

import math


class Bracket:
    """Works on positions in `values`. `low` starts just below them and `high` just above, and they close in."""

    def __init__(self, values: range) -> None:
        self.values = values
        self.low, self.high = -1, len(values)
        self.probes = 0
        self._allowed = 2 * math.ceil(math.log2(len(values) + 1))  # twice what bisection alone would take

    @property
    def largest(self) -> int | None:
        return self.values[self.low] if self.low >= 0 else None

    @property
    def first_oom(self) -> int | None:
        return self.values[self.high] if self.high < len(self.values) else None

    @property
    def closed(self) -> bool:
        return self.high - self.low == 1

    @property
    def middle(self) -> int:
        return (self.low + self.high) // 2

    @property
    def must_bisect(self) -> bool:
        """Whether one more poor guess would leave too few probes to finish by bisection."""
        return self.probes + 1 + math.ceil(math.log2(self.high - self.low)) > self._allowed

    def position(self, value: float) -> int:
        """That of the highest value that is not above `value`, or of the nearest end."""
        return int(min(max((value - self.values.start) // self.values.step, 0), len(self.values) - 1))

    def inside(self, position: int) -> int:
        """The nearest position whose verdict is not known yet."""
        return min(max(position, self.low + 1), self.high - 1)

    def narrow(self, value: int, fits: bool) -> None:
        self.probes += 1
        if fits:
            self.low = self.position(value)
        else:
            self.high = self.position(value)

    def end_at(self, most: int) -> None:
        """Forget the values above `most`, which lies between the highest that fitted and the lowest that did not."""
        self.values = range(self.values.start, most + 1, self.values.step)
        self.high = len(self.values)
