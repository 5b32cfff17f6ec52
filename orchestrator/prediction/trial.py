"""The Trial that a predicted task is given."""

from typing import Any

from ..measure.metrics import NoValue
from ..measure.trial import Timing, Trial
from .tracing.fake_device import without_fake_device
from .tracing.made_up_numbers import is_made_up


class PredictedTrial(Trial):
    has_series = False
    """Whether any sample has been kept."""
    has_shown_times = False
    """Whether the task has looked into a Timing."""

    @property
    def timing(self) -> Timing:
        def noting(look: Any) -> Any:
            def method(*args: Any) -> Any:
                self.has_shown_times = True
                return look(*args)

            return method

        looks = {name: noting(getattr(Timing, name)) for name in ("__getattribute__", "__getitem__", "__iter__")}
        watched: Timing = type("Timing", (Timing,), looks)(*super().timing)
        return watched

    def log(self, name: str, value: Any, step: int | None = None) -> None:
        # Without the fake device, a tensor shows that it is on the meta device and has no value to log.
        without_fake_device(self._log, name, value, step)

    def _log(self, name: str, value: Any, step: int | None) -> None:
        has_value = not (is_made_up(value) or getattr(value, "is_meta", False))
        super().log(name, value if has_value else NoValue(), step)
        self.has_series |= has_value
