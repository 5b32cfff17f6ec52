"""Submits trials as Ray tasks, and follows them and the nodes. Ray is imported only once it has been started."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from ...errors import RunError
from ...protocol.columns import ResultSource
from ...protocol.orders import Order, Slot, ZygoteAddress
from ...protocol.results import Lost, Outcome
from ...sweep.load import Sweep
from ...sweep.points import Point
from ..calls import call_of
from ..executor import Job, Offer
from .inventory import Inventory, Node

_REFRESH_SECONDS = 2.0
_STARVED_SECONDS = 20.0
_DEMAND = 64  # trials kept waiting under --wait, for an autoscaler to see
_LOSSES = {
    "WorkerCrashedError": "its Ray worker died",
    "NodeDiedError": "its node died",
    "LocalRayletDiedError": "its node died",
    "OutOfMemoryError": "Ray killed its worker for lack of host memory",
}


def chosen_threads() -> int | None:
    """The number of threads that the user has set for this machine's trials."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    return int(threads) if threads.isdigit() else None


@dataclass
class _Attempt:
    job: Job
    labels: dict[str, str]
    gpus: int
    node: str | None = None  # known once it has started


class RayExecutor:
    source: ResultSource = "measured"

    def __init__(
        self,
        sweep: Sweep,
        inventory: Inventory,
        living_nodes: Callable[[], list[Node]],
        start: Callable[[], None] | None = None,
        zygote: ZygoteAddress | None = None,
    ) -> None:
        """`start` is called before the first trial, if Ray is not running yet."""
        self.inventory, self.quarantined = inventory, set[Slot]()
        self._options, self._secrets = sweep.options, sweep.secrets
        self._living_nodes, self._start, self._zygote = living_nodes, start, zygote
        self._attempts: dict[Any, _Attempt] = {}  # by Ray's generator of the task's results
        self._held_back: list[Job] = []  # submitted, and not yet given to Ray
        self._holders: dict[Any, Slot] = {}  # tasks that keep a quarantined slot occupied
        self._refreshed_at = self._none_starved_at = time.monotonic()
        self._offer = cache(inventory.offer)

    def slots(self) -> int:
        return max(self.inventory.devices() - len(self.quarantined), 1) * self._options.per_gpu

    def width(self, job: Job) -> int:
        if job.point.real_ranks == 1:
            return 1
        return self.inventory.gpus_for(job.point) * self._options.per_gpu

    def backlog(self) -> int:
        if self._options.address and self._options.gpus:  # a cluster would run the backlog too, on further GPUs
            return 0
        # With several types of GPU, the next trials in line may all be for a type that is busy.
        mixed = len({node.gpu_type for node in self.inventory.nodes if node.gpus}) > 1
        return max(self.slots(), _DEMAND if self._options.wait or mixed else 0)

    def devices(self, point: Point) -> int:
        wanted, gpus = point.value("gpu_type"), self.inventory.gpus_for(point)
        if gpus == 1:
            return self.inventory.devices(wanted) - len(self._quarantined_of(wanted))
        embedded = not self._options.address  # its one node has no id here
        return sum(
            (min(node.gpus, self._options.gpus or node.gpus) if embedded else node.gpus)
            - sum(embedded or slot.node_id == node.id for slot in self.quarantined)
            >= gpus
            for node in self.inventory.nodes_for(point)
        )

    def offer(self, point: Point) -> Offer:
        return self._offer(point.value("gpu_type"))

    def submit(self, job: Job) -> None:
        if self._start:
            start, self._start = self._start, None
            start()
        self._held_back.append(job)
        self._hand_over()

    def _hand_over(self) -> None:
        """Give Ray the jobs that cannot take GPUs from an earlier one of another width.

        Ray starts whatever fits, so narrow trials would take each GPU as it came free, and a wide one would starve.
        """
        ahead = [attempt.job for attempt in self._attempts.values() if attempt.node is None]
        jobs, self._held_back = self._held_back, []
        for job in jobs:
            if self._exceeds_gpus_option(job) or any(self._compete(job, other) for other in ahead):
                self._held_back.append(job)
            else:
                self._start_task(job)
            ahead.append(job)

    def _compete(self, job: Job, other: Job) -> bool:
        if job.point.real_ranks == other.point.real_ranks:
            return False
        ours, theirs = ({node.id for node in self.inventory.nodes_for(each.point)} for each in (job, other))
        return bool(ours & theirs)

    def _exceeds_gpus_option(self, job: Job) -> bool:
        """An embedded Ray has only that many GPUs, but a cluster has more."""
        if not (self._options.address and self._options.gpus and self.inventory.uses_gpus):
            return False
        held = sum(attempt.gpus for attempt in self._attempts.values())
        return held + self.inventory.gpus_for(job.point) > self._options.gpus

    def _start_task(self, job: Job) -> None:
        from . import remote

        options, inventory = self._options, self.inventory
        is_wide, gpus = job.point.real_ranks > 1, inventory.gpus_for(job.point)
        shared = options.per_gpu > 1 and not job.alone and not is_wide
        whole = 1 if inventory.uses_gpus else inventory.cpus_a_trial
        share = whole / options.per_gpu if shared else whole
        # Ray counts in ten-thousandths, and allows a fraction only below 1.
        share = int(share * 10_000) / 10_000 if share < 1 else int(share)
        order = Order(
            call=call_of(job.point),
            device=inventory.device,
            limits=options.limits,
            snapshot=options.snapshot,
            holds_gpu=inventory.uses_gpus,
            shared=shared,
            threads=None if options.address else chosen_threads(),
            secrets=self._secrets,
            uploaded=bool(options.address),
            stored_for=job.stored_for,
            zygote=self._zygote,
        )
        needs = {"num_gpus": share * gpus, "num_cpus": 0} if inventory.uses_gpus else {"num_cpus": share}
        labels = self._labels(job)
        task = remote.run_trial.options(**needs, label_selector=labels or None)
        started = task.remote(order, share, frozenset(self.quarantined), inventory.vetted_for(job.point))
        self._attempts[started] = _Attempt(job, labels, gpus)

    def collect(self, timeout: float) -> list[tuple[Job, Outcome]]:
        import ray

        for holder, slot in list(self._holders.items()):
            if slot not in self.quarantined:
                ray.cancel(holder)
                del self._holders[holder]
        waiting = list(self._attempts)
        if ready := ray.wait(waiting, timeout=timeout)[0]:
            ready = ray.wait(waiting, num_returns=len(waiting), timeout=0)[0]
        ended = []
        for task in ready:
            job = self._attempts[task].job
            if outcome := self._receive(task):
                ended.append((job, outcome))
        if self._held_back:
            self._hand_over()
        # Following the nodes may end the sweep, and must not take finished trials with it.
        if not ended and time.monotonic() - self._refreshed_at >= _REFRESH_SECONDS:
            self._follow_nodes()
        return ended

    def cancel_all(self) -> None:
        if self._attempts or self._holders:
            import ray

            for task in (*self._attempts, *self._holders):
                with contextlib.suppress(Exception):
                    ray.cancel(task)

    def _quarantined_of(self, gpu_type: str | None) -> set[Slot]:
        if not self._options.address:
            return self.quarantined
        nodes = {node.id for node in self.inventory.eligible(gpu_type)}
        return {slot for slot in self.quarantined if slot.node_id in nodes}

    def _labels(self, job: Job) -> dict[str, str]:
        return self.inventory.selector_for(job.point, job.lost_on)

    def _receive(self, task: Any) -> Outcome | None:
        """Take the next thing that a task yields. None if the trial has only been placed."""
        import ray
        from ray import exceptions

        from .remote import Placed

        received: Placed | Outcome
        try:
            received = ray.get(next(task))
        except (exceptions.RuntimeEnvSetupError, exceptions.RayTaskError) as error:
            cause = getattr(error, "cause", None)
            if not isinstance(cause, exceptions.TaskCancelledError | KeyboardInterrupt | OSError | MemoryError):
                raise RunError(f"a worker could not run a trial:\n{error}") from None
            received = Lost(f"its worker failed: {cause!r}")
        except (exceptions.RayError, StopIteration) as error:
            reason = _LOSSES.get(type(error).__name__, "its worker was lost")
            received = Lost(reason, host_memory=isinstance(error, exceptions.OutOfMemoryError))
        if isinstance(received, Placed):
            self._attempts[task].node = received.slot.node_id
            if received.quarantined:
                self._holders[task] = received.slot
            if received.quarantined or not received.vetted:
                self.submit(self._attempts.pop(task).job)
            return None
        attempt = self._attempts.pop(task)
        if isinstance(received, Lost) and attempt.node:
            attempt.job.lost_on.add(attempt.node)
        return received

    def _follow_nodes(self) -> None:
        """Follow nodes as they come and go. A trial that no node can take any more would wait in Ray for ever."""
        import ray

        self._refreshed_at = time.monotonic()
        self.inventory.follow(self._living_nodes())
        self._offer.cache_clear()
        self.quarantined &= self._quarantined_of(None)  # forget those whose nodes have gone
        queued = {task: attempt.job for task, attempt in self._attempts.items() if attempt.node is None}
        for job in queued.values():
            # Where only quarantined cards are left, a failure is better than a hang.
            if self.quarantined and self.devices(job.point) <= 0:
                self.quarantined -= self._quarantined_of(job.point.value("gpu_type"))
        if not self._options.address:
            return
        self._stop_if_starved(list(queued.values()))
        for task, job in queued.items():
            if self._labels(job) != self._attempts[task].labels:  # a node of its type has come, or the others have gone
                ray.cancel(task)
                self.submit(self._attempts.pop(task).job)

    def _stop_if_starved(self, queued: list[Job]) -> None:
        starved = [job for job in queued if not self.inventory.nodes_for(job.point)]
        if not starved or self._options.wait:
            self._none_starved_at = self._refreshed_at
        elif self._refreshed_at - self._none_starved_at > _STARVED_SECONDS and len(queued) == len(self._attempts):
            wanted = starved[0].point.value("gpu_type") or ("a GPU" if self.inventory.uses_gpus else "a CPU")
            if (ranks := starved[0].point.real_ranks) > 1:
                wanted += f" for each of {ranks} ranks"
            raise RunError(f"no node with {wanted} is left; run the same command to go on, with --wait to wait for one")
