"""Answers a prediction from the trace of another that differs only in `card` and `memory_limit`."""

import copy
import dataclasses
from collections import defaultdict

from ..protocol.card_times import on_card
from ..protocol.cards import GpuSpec, nccl_bytes
from ..protocol.orders import Order
from ..protocol.results import TrialResult
from .run_order import card_columns

HARDWARE = ("card", "memory_limit")


def work_of(order: Order) -> str:
    """Equal for orders that differ only in their hardware. A task that takes it as arguments does other work."""
    call = order.call
    params = {name: value for name, value in call.params.items() if name not in HARDWARE}
    reserves_for_nccl = bool(call.params["card"] and nccl_bytes(call.world_size))  # the row may warn of that
    return repr((call.task, call.arguments, call.assets, params, reserves_for_nccl))


class SharedTraces:
    def __init__(self) -> None:
        self._results: defaultdict[str, list[TrialResult]] = defaultdict(list)

    def add(self, work: str, result: TrialResult) -> None:
        if result.holds_for:
            self._results[work].append(copy.deepcopy(result))  # the scheduler goes on to complete its own

    def answer(self, work: str, order: Order) -> TrialResult | None:
        """What tracing the order would give, once `with_times_of` has picked its times; None if it must be traced."""
        gpu, cap = order.device, order.call.cap
        assert isinstance(gpu, GpuSpec)
        for result in self._results.get(work, ()):
            assert result.holds_for
            if gpu in result.holds_for.gpus and (cap is None or cap >= result.holds_for.lowest_cap):
                columns = dataclasses.replace(
                    result.columns, gpu_total_bytes=None, cap_bytes=cap, close=None if cap is None else False
                )
                columns.update(card_columns(gpu, order.call.params["card"]))
                return dataclasses.replace(result, columns=columns, notes=[])
        return None


def with_times_of(gpu: GpuSpec, result: TrialResult) -> TrialResult:
    """A trace's result, with this card's times as plain numbers."""
    columns = dataclasses.replace(result.columns, step_s=on_card(result.columns.step_s, gpu))
    if times := result.holds_for and result.holds_for.times:
        traced, own = next(iter(times.values())), times[gpu]
        columns.device_s, columns.bound = own.device_s, own.bound
        others = [text for text in (columns.warnings or "").split("; ") if text not in traced.warnings]
        columns.warnings = "; ".join(filter(None, (*others, *own.warnings))) or None
    return dataclasses.replace(
        result,
        columns=columns,
        metrics={name: on_card(value, gpu) for name, value in result.metrics.items()},
        stages=[stage._replace(seconds=on_card(stage.seconds, gpu)) for stage in result.stages],
        ranks=[rank._replace(step_s=on_card(rank.step_s, gpu)) for rank in result.ranks],
    )
