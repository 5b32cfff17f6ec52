"""The clock of a predicted trial, and what its row says of a step's time."""

from typing import Any

import numpy as np

from ...measure.clock import Clock
from ...protocol.card_times import ByCard, CardTimes
from ...protocol.cards import GpuSpec
from .timeline import COMMUNICATION, COMPUTE, HOST, MEMORY, UNRULED_SHARE, Seconds, Timeline

_NOTABLE_SHARE = 0.05


class PredictedClock(Clock):
    is_predicted = True

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._steps: list[tuple[ByCard, Seconds]] = []  # the length of each, and what it was spent on

    def synchronize(self) -> None:
        self._timeline.log.append(None)

    def start(self) -> Any:
        self.synchronize()
        return self._timeline.now()

    def since(self, start: Any) -> float:
        now, spent = self.start()
        self._steps.append((self._by_card(now - start[0]), spent - start[1]))
        return self._steps[-1][0]

    def mark(self) -> Any:
        return self._timeline.now()[0]

    def between(self, start: Any, end: Any) -> float:
        return self._by_card(end - start)

    def _by_card(self, seconds: Seconds) -> ByCard:
        # Rounding keeps a figure from depending on how much time had passed before it.
        return ByCard({gpu: float(f"{each:.6g}") for gpu, each in zip(self._timeline.gpus, seconds, strict=True)})

    def explain(self, step_times: list[float]) -> dict[GpuSpec, CardTimes]:
        """By the medians over these steps, each of which `since` has returned. Steps may differ, as batches do."""
        chosen = set(map(id, step_times))
        steps = [(length, spent) for length, spent in self._steps if id(length) in chosen]
        found = {}
        for card, (gpu, rates) in enumerate(zip(self._timeline.gpus, self._timeline.rates, strict=True)):
            each = np.array([spent[:, card] for _, spent in steps])
            on, device_s = np.median(each, axis=0), np.median(each[:, COMPUTE] + each[:, MEMORY])
            step_s = np.median([length.cards[gpu] for length, _ in steps])
            kernels = "compute" if on[COMPUTE] > on[MEMORY] else "memory"
            limits = {kernels: device_s, "host": on[HOST], "communication": on[COMMUNICATION]}
            warnings = [rates.caveat] if rates.caveat else []
            if on[COMMUNICATION]:
                warnings.append("the time of communication is unverified, and is that of GPUs in one machine")
            if (share := on[UNRULED_SHARE] / step_s) > _NOTABLE_SHARE:
                warnings.append(f"{share:.0%} of the step's time is work that was costed by its bytes alone")
            found[gpu] = CardTimes(float(f"{device_s:.6g}"), max(limits, key=limits.__getitem__), tuple(warnings))
        return found
