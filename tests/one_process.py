"""Runs a sweep with the test's process as its driver and its worker: real forks and real files, and no Ray to start."""

import contextlib
import dataclasses

from support import start_reader, zygote_for

from orchestrator.commands.run_sweep import run_sweep
from orchestrator.executors.calls import call_of
from orchestrator.executors.executor import Offer
from orchestrator.executors.run_order import run_order
from orchestrator.isolation import server_handle
from orchestrator.protocol.cards import GpuSpec
from orchestrator.protocol.orders import Order
from orchestrator.signatures.reader import read_tasks
from orchestrator.sweep.load import load_sweep
from orchestrator.sweep.overrides import read_overrides
from orchestrator.sweep.spec import Search


class Worker:
    def __init__(self, sweep, predict, trials_left):
        self.source = "predicted" if predict else "measured"
        self.quarantined, self._jobs = set(), []
        self._sweep, self._predict, self._trials_left = sweep, predict, trials_left

    def slots(self):
        return 1

    def width(self, job):
        return 1

    def backlog(self):
        return 0

    def devices(self, point):
        return 1

    def offer(self, point):
        return Offer(frozenset({self.source}))

    def submit(self, job):
        self._jobs.append(job)

    def collect(self, timeout):
        if not timeout:
            return []
        if self._trials_left == 0:
            raise KeyboardInterrupt
        self._trials_left -= 1
        job = self._jobs.pop()
        call = call_of(job.point)
        zygote = zygote_for(call.task, self._predict)
        order = Order(
            call=call,
            device=GpuSpec.of(job.point.value("card")) if self._predict else "cpu",
            limits=self._sweep.options.limits,
            threads=1,
            secrets=self._sweep.secrets,
            zygote=dataclasses.replace(zygote, settings=dataclasses.replace(zygote.settings, cwd=call.cwd)),
        )
        return [(job, dataclasses.replace(run_order(order, 1), fingerprint=self.source))]

    def close(self):
        """As at the end of a command, so that the next one imports the task again."""
        while server_handle._servers:
            server_handle._servers.popitem()[1].close()


def search(min=None, max=None, step=1):
    """For the largest `n`."""
    return Search("largest", "n", min, max, step, 0.0, "test")


def run(sweep, *words, predict=False, largest=None, interrupt_after=-1, out="out", **options):
    """Returns the Run, or None if it was interrupted, as by Ctrl-C, after `interrupt_after` trials."""

    def read(refs, env, _):
        return read_tasks(refs, env, start_reader)

    loaded = load_sweep(sweep, read_overrides(words), {"out": out, **options}, search=largest, read=read)
    worker = Worker(loaded, predict, interrupt_after)
    with contextlib.suppress(KeyboardInterrupt):
        return run_sweep(loaded, lambda *_: contextlib.closing(worker))
    return None
