"""The functions that run in Ray's workers."""

import os
import platform
import time
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import ray

from ...machine import diagnostics, hardware
from ...protocol.orders import Order, Slot
from ...protocol.results import Outcome, TrialResult
from ..run_order import run_order


class Placed(NamedTuple):
    """What a trial's task yields first. In a quarantined slot, or on a node that is not vetted, it goes no further."""

    slot: Slot
    quarantined: bool
    vetted: bool  # the driver had looked at the node. One that has just joined may have other GPUs, or an old driver.


def trial(
    order: Order, share: float, quarantined: frozenset[Slot], vetted: frozenset[str] | None
) -> Iterator[Placed | Outcome]:
    """`share` is how many GPUs, or else CPUs, each trial of one rank holds."""
    node_id = ray.get_runtime_context().get_node_id()
    slot = Slot(node_id, platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES") if order.holds_gpu else None)
    yield (placed := Placed(slot, slot in quarantined, vetted is None or node_id in vetted))
    while slot in quarantined:  # Ray cannot be told to avoid one GPU, so this holds it until it is cancelled
        time.sleep(0.5)
    if not placed.vetted:
        return
    outcome = run_order(order, _trials_at_once(node_id, "GPU" if order.holds_gpu else "CPU", share))
    if isinstance(outcome, TrialResult):
        outcome.slot = slot
    yield outcome


@cache
def _trials_at_once(node_id: str, resource: str, share: float) -> int:
    resources = next(entry["Resources"] for entry in ray.nodes() if entry["NodeID"] == node_id)
    return max(int(resources.get(resource, 1) / share + 0.01), 1)


def look() -> hardware.Machine:
    return hardware.look()


def examine() -> list[diagnostics.Check]:
    return diagnostics.examine()


# max_calls=0: Ray would otherwise end a GPU task's worker after one call, and the warm server with it.
run_trial = ray.remote(max_calls=0, max_retries=0)(trial)
examine_node = ray.remote(num_cpus=0, max_retries=0)(examine)
look_at_node = ray.remote(num_cpus=0, max_retries=0)(look)
