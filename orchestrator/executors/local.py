"""Runs predictions in local workers, one for each core, each with a warm server. No Ray, and no torch here."""

import contextlib
import dataclasses
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait

from .. import code_version, digests
from ..errors import InputError
from ..machine import hardware, host_memory, processes
from ..protocol.cards import CARDS, GpuSpec, nccl_bytes
from ..protocol.columns import ResultSource
from ..protocol.orders import Order, ServerSettings, Slot, ZygoteAddress
from ..protocol.results import Lost, Outcome, TrialResult
from ..protocol.verification import get_torch_release
from ..sweep.load import Sweep
from ..sweep.points import Point
from . import calibrations
from .calls import call_of
from .executor import Job, Offer
from .shared_traces import HARDWARE, SharedTraces, with_times_of, work_of
from .verifications import read_verification

_BYTES_A_WORKER = 2**30
_THREADS = 1
_LONGEST_BACKLOG = 256


@dataclasses.dataclass(eq=False)
class _Request:
    job: Job
    order: Order
    work: str


def expected_settings(env: Mapping[str, str]) -> ServerSettings:
    """Those that a worker will find for a point whose parameter `env` is this."""
    return ServerSettings(threads=_THREADS, variables=dict(env), capability=None, cwd=os.getcwd(), predicts=True)


@contextlib.contextmanager
def open_executor(
    sweep: Sweep, warn: Callable[[str], None], zygote: ZygoteAddress | None = None
) -> Iterator["LocalExecutor"]:
    if any(goal.point.value("card") is None and goal.point.value("memory_limit") is None for goal in sweep.goals):
        raise InputError("a predicted search needs a limit: set card (such as card=rtx-4090) or memory_limit")
    if any(point.value("gpu_type") and not point.value("card") for point in sweep.all_points):
        warn("gpu_type chooses among a cluster's GPUs, and means nothing to a prediction; set card")
    with contextlib.closing(LocalExecutor(sweep, zygote=zygote)) as executor:
        yield executor


class LocalExecutor:
    source: ResultSource = "predicted"

    def __init__(
        self, sweep: Sweep, real_gpu: Callable[[Point], GpuSpec] | None = None, zygote: ZygoteAddress | None = None
    ) -> None:
        """`real_gpu` names the GPU that a point is about to be measured on. Its `card` is then only a cap."""
        self.quarantined = set[Slot]()
        self._options, self._secrets, self._real_gpu = sweep.options, sweep.secrets, real_gpu
        self._zygote = zygote
        self._slots = max(min(hardware.cores(), host_memory.room()[0] // _BYTES_A_WORKER), 1)
        self._workers: dict[Connection, subprocess.Popen[bytes]] = {}
        self._waiting: list[_Request] = []
        self._running: dict[Connection, _Request] = {}
        self._traces = SharedTraces()
        # A real GPU's `card` is only a cap, so its traces say nothing of that card.
        points = [] if real_gpu else sweep.all_points
        self._gpus = frozenset(GpuSpec.of(point.value("card")) for point in points)
        self._hardware_choices = len({tuple(map(point.value, HARDWARE)) for point in points})
        self._calibrations = calibrations.read(CARDS)
        self._machine = [hardware.look("").fingerprint(None), code_version.digest(predicted=True)]
        self._fingerprint = cache(self._fingerprint_of)
        self._installed_torch = hardware.look("").versions["torch"] or ""
        self._verification_summary = cache(self._read_verification_summary)

    def slots(self) -> int:
        return self._slots

    def width(self, job: Job) -> int:
        return 1

    def backlog(self) -> int:
        """Enough that each worker finds work of its own, although neighbours in a grid may share theirs."""
        return min(self._slots * max(self._hardware_choices - 1, 0), _LONGEST_BACKLOG)

    def devices(self, point: Point) -> int:
        return 1

    def offer(self, point: Point) -> Offer:
        capacity = self._real_gpu(point).cap_bytes if self._real_gpu else None
        return Offer(frozenset({self._fingerprint(point.value("card"), point.for_torch)}), capacity=capacity)

    def _fingerprint_of(self, card: str | None, for_torch: str | None) -> str:
        calibration = repr(self._calibrations.get(GpuSpec.of(card).timed_as))
        return digests.of_value([*self._machine, calibration, self._verification_summary(card, for_torch)])

    def _read_verification_summary(self, card: str | None, for_torch: str | None) -> str | None:
        verification = read_verification(GpuSpec.of(card).name, get_torch_release(for_torch or self._installed_torch))
        return verification.summarize() if verification else None

    def submit(self, job: Job) -> None:
        order = self._order(job.point)
        self._waiting.append(_Request(job, order, work_of(order)))

    def collect(self, timeout: float) -> list[tuple[Job, Outcome]]:
        ended: list[tuple[Job, Outcome]] = []
        for request in list(self._waiting):
            if result := self._traces.answer(request.work, request.order):
                self._waiting.remove(request)
                ended.append((request.job, self._settled(request, result)))
        if ended:  # the scheduler may now have other work, which is better for a free worker than what is waiting
            timeout = 0
        if timeout:  # nor does anything new start when the scheduler takes a last look, after Ctrl-C
            self._hand_out()
        ready = wait(list(self._running), timeout)
        for worker in [worker for worker in self._running if worker in ready]:
            request, outcome = self._running.pop(worker), self._receive(worker)
            if isinstance(outcome, TrialResult) and self._hardware_choices > 1 and not self._options.snapshot:
                self._traces.add(request.work, outcome)
            ended.append((request.job, self._settled(request, outcome)))
        return ended

    def _settled(self, request: _Request, outcome: Outcome) -> Outcome:
        if not isinstance(outcome, TrialResult):
            return outcome
        assert isinstance(request.order.device, GpuSpec)
        result = with_times_of(request.order.device, outcome)
        card, for_torch = request.job.point.value("card"), request.job.point.for_torch
        result.fingerprint = self._fingerprint(card, for_torch)
        result.columns.verification = self._verification_summary(card, for_torch)
        return result

    def _hand_out(self) -> None:
        """A request whose work is being traced goes last, because that trace may answer it."""
        while self._waiting and len(self._running) < self._slots:
            traced = {request.work for request in self._running.values()}
            request = next((each for each in self._waiting if each.work not in traced), self._waiting[0])
            self._waiting.remove(request)
            worker = next((each for each in self._workers if each not in self._running), None) or self._start_worker()
            self._running[worker] = request
            with contextlib.suppress(OSError):  # `collect` finds that it is gone
                worker.send((request.order, self._slots))

    def close(self) -> None:
        for process in self._workers.values():
            process.terminate()
        for worker, process in self._workers.items():
            worker.close()
            process.wait()

    def _order(self, point: Point) -> Order:
        call = call_of(point)
        gpu, params = GpuSpec.of(call.params["card"]), call.params
        if self._real_gpu:
            gpu = self._real_gpu(point)
            most = gpu.cap_bytes - nccl_bytes(call.world_size)
            params = params | {"memory_limit": min(call.cap or most, most)}
        return Order(
            call=dataclasses.replace(call.drop_weights(), params=params),
            device=gpu,
            limits=self._options.limits,
            snapshot=self._options.snapshot,
            threads=_THREADS,
            other_gpus=self._gpus,
            calibrations=self._calibrations,
            seeks_need=not self._real_gpu,  # such a prediction only starts a search, and is not stored
            zygote=self._zygote,
            secrets=self._secrets,
        )

    def _receive(self, worker: Connection) -> Outcome:
        try:
            result: TrialResult = worker.recv()
        except (EOFError, OSError):
            worker.close()
            self._workers.pop(worker).wait()
            return Lost("its worker died")
        return result

    def _start_worker(self) -> Connection:
        ours, theirs = Pipe()
        with theirs:
            self._workers[ours] = subprocess.Popen(
                processes.python(f"{__package__}.local_worker", theirs.fileno(), os.getpid()),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is the driver's to handle
            )
        return ours
