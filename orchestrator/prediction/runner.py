"""Predicts one trial, in a process that is used for nothing else afterwards."""

import gc
import math
import os
import re
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ..measure.instruments import Instruments
from ..measure.recorder import STEPS_TO_SEE_ALL, Recorder
from ..measure.runner import SNAPSHOT, TaskFunction, TrialRunner
from ..measure.trial import Trial
from ..protocol.card_times import ByCard, CardTimes
from ..protocol.cards import GpuSpec
from ..protocol.columns import Columns
from ..protocol.messages import HoldsFor, RowWarning, SavedFile, Send, discard_times
from ..protocol.orders import Launch
from ..protocol.status import Status
from ..units import is_timed, show_bytes
from . import snapshot, spawned_workers
from .allocator.ledger import fits
from .errors import Untraceable
from .kernels import releases
from .kernels.traced_gpu import TracedGpu
from .meter import PredictedMeter
from .retry import MARGIN, Retry
from .sandbox import worker_warnings
from .sandbox.sandbox import Sandbox, SandboxState
from .step_replay import ReplayingTrial
from .timing.clock import PredictedClock
from .timing.timeline import Timeline
from .tracing.made_up_numbers import is_made_up
from .trial import PredictedTrial

_NEVER = 2**30
_WRITE_DENIED = re.compile("permission denied|readonly database|unable to open|for writing", re.IGNORECASE)


class PredictionRunner(TrialRunner):
    def __init__(self, launch: Launch, send: Send, gpu: GpuSpec) -> None:
        super().__init__(launch, send)
        self._gpu = TracedGpu(gpu, launch.other_gpus)
        self._timeline = Timeline(self._gpu.candidates, launch.calibrations, launch.call.launch_s)
        self._clock = PredictedClock(self._timeline)
        self._times: dict[GpuSpec, CardTimes] = {}
        self._meter: PredictedMeter
        self._status: Status | None = None
        self._until_exit = ExitStack()
        self._has_figures = False
        self._sandbox: Sandbox | None = None
        self._retry = Retry()

    @property
    def emulates_peers(self) -> bool:
        return True  # also the group of one that a script may make for itself

    def wind_up(self, recorder: Recorder | None) -> None:
        if self._retry.is_fork:
            self._retry.end_fork(self._meter.ledger if self._status == Status.OK else None, self.call.cap or 0)
        if (cap := self.call.cap) is not None and self._status in (Status.OK, Status.OOM):
            self.send(Columns(close=self._is_close(cap)))
        if self._status == Status.OOM and self.launch.seeks_need:
            self._say_what_is_needed()
        self._retry.close()
        if self.launch.snapshot and recorder and self._status in (Status.OK, Status.OOM):
            oom = self._meter.latest_oom if self._status == Status.OOM else None
            self.send(SavedFile(SNAPSHOT, snapshot.dump(self._meter.ledger, recorder.kinds().of, oom)))
        if self._status == Status.OK:
            if recorder and recorder.step_s:
                self._explain_time(recorder.step_times)
            self._say_what_it_holds_for()

    def load_task(self) -> TaskFunction:
        """The GPU is faked first, because the task's module may ask for one as it is imported."""
        torch.set_num_threads(1)  # other cores have other trials, and a thread pool would not survive the retry's fork
        torch_version, world_size = self.call.for_torch or str(torch.__version__), self.call.world_size or 1
        if warning := releases.select(torch_version):
            self._warn(warning)
        self._meter = meter = PredictedMeter(self._gpu, self._timeline, self.call.cap, self._warn, world_size)
        meter.on_out_of_memory = self._on_out_of_memory
        meter.on_unmodelled_time = lambda reason: discard_times(self.send, reason)
        if self.call.task.steady:  # a built-in task, whose habits are known
            meter.fake_device.reads_host_weights = meter.tracer.may_catch_oom = False
            # It leaves no tensor in an old reference cycle, and looking for those takes a tenth of a large trace.
            gc.set_threshold(*gc.get_threshold()[:2], _NEVER)
        else:  # any other may write files
            assert self.launch.scratch
            scratch = os.path.realpath(self.launch.scratch)
            # A forked worker inherits the sandbox, and cannot send.
            self._sandbox = Sandbox(SandboxState(scratch), partial(self._warn_from_any_process, os.getpid(), scratch))
            worker_settings = spawned_workers.WorkerSettings(self._gpu.candidates[0], torch_version, world_size)
            spawned_workers.install(self._sandbox, worker_settings)
        return super().load_task()

    def make_recorder(self) -> Recorder:
        # No step is slower for being early, so only their total number matters. The breakdown looks at the warm-up.
        params = self.call.params
        total = params["warmup"] + params["steps"]
        warmup = min(total, max(params["warmup"], STEPS_TO_SEE_ALL))
        return Recorder(
            Instruments(self._meter, self._clock, reads_host_memory=False), self.send, warmup, total - warmup
        )

    def make_trial(self, recorder: Recorder) -> Trial:
        if self._sandbox:
            return PredictedTrial(recorder, self._sandbox.trial_folder, world_size=self.call.world_size or 1)
        return ReplayingTrial(recorder, self.launch.scratch, self.call.world_size or 1, self._meter)

    def call_task(self, task: TaskFunction, trial: Trial) -> Any:
        returned = super().call_task(task, trial)
        # Without the fake device, a returned tensor shows that it has no values, and becomes a null.
        self._until_exit.enter_context(torch._C.DisableTorchFunction())
        if not self._meter.allocations():
            runs_script = self.call.task.runs_script
            trial.warn("the script put nothing on the GPU" if runs_script else "the task put nothing on trial.device")
        return returned

    def metrics_of(self, returned: Any, trial: Trial) -> dict[str, Any]:
        """A made-up value becomes a null. So does a time from the task's own clock, which is that of the tracing."""
        found = super().metrics_of(returned, trial)
        # Tables, gates and `compare` know a predicted time by its name, and would take these for exact figures.
        if unmarked := [name for name, value in found.items() if _holds_time(value) and not is_timed(name)]:
            trial.warn(f"{', '.join(unmarked)} left null: a predicted time or rate needs a name that ends in _s")
        found = {
            name: None if name in unmarked or _is_own_time(name, value) else _without_made_up(value)
            for name, value in found.items()
        }
        assert isinstance(trial, PredictedTrial)
        self._has_figures = trial.has_series or any(map(_holds_number, found.values()))
        if trial.has_shown_times and not (self.call.task.steady or self.call.task.runs_script):
            self._gpu.ask(lambda gpu: gpu)  # whatever the task has made of its times holds for this card alone
        return found

    def end(self, columns: Columns) -> None:
        """If Untraceable was raised and then swallowed or wrapped, nothing that came after it can be trusted."""
        if Untraceable.raised and not (columns.error or "").startswith(Untraceable.__name__):
            error = f"{Untraceable.__name__}: {Untraceable.raised[0]}"
            columns = Columns(status=Status.ERROR, error=error, stage=columns.stage)
        if hasattr(self, "_meter") and columns.status != Status.SKIPPED:
            self._warn_of_made_up_values(columns)
        if columns.status == Status.ERROR and self._children.unseen(used_device=True):
            self._warn("the task started a process, which has no GPU in a prediction; measure it with `vramsweep run`")
        if columns.status == Status.ERROR and self._sandbox and _WRITE_DENIED.search(columns.error or ""):
            self._warn(
                "a prediction denies writes by native code outside the trial's directory, which may have caused this "
                "error; write to {trial_dir} or trial.folder, or measure with `vramsweep run`"
            )
        if self._sandbox:
            for message in worker_warnings.read_all(self._sandbox.get_state().scratch):
                self._warn(message)
        self._status = columns.status
        super().end(columns)

    def _warn(self, text: str) -> None:
        self.send(RowWarning(text))

    def _warn_from_any_process(self, trial_pid: int, scratch: str, text: str) -> None:
        if os.getpid() == trial_pid:
            self._warn(text)
        else:
            worker_warnings.record(scratch, text)

    def _warn_of_made_up_values(self, columns: Columns) -> None:
        made_up = self._meter.tracer.made_up
        if made_up.first_read is None:
            return
        self._warn(
            f"values that only a real run has, such as a loss, were read{made_up.first_read}: they were made up, "
            "and any branch on one is assumed to go as in healthy training"
        )
        if made_up.first_integer_read is not None:
            self._warn(
                f"counts or indices that come from weights were read{made_up.first_integer_read}: they were made up, "
                "so the figures hold only if no tensor's size or number of passes depends on them"
            )
        if made_up.first_array_read is not None:
            self._warn(
                f"an array of such values was read{made_up.first_array_read}: its elements are all equal, "
                "so the figures hold only if no tensor's size depends on which of them pass a test"
            )
        if self.call.task.runs_script and columns.stopped_early is False:
            self._warn(
                "each made-up value is lower than the last, so a script that stops on one may have ended too soon"
            )
        if self._has_figures:
            self._warn(
                "a metric or a series that is computed from made-up values means nothing, even if it is not null"
            )

    def _on_out_of_memory(self) -> bool:
        """The retry's messages, output and files go nowhere."""
        was_fork = self._retry.is_fork
        has_more = self._retry.on_out_of_memory(self._meter.ledger)
        if self._retry.is_fork and not was_fork:
            if self._sandbox:
                self._sandbox.part_from_parent()
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        return has_more

    def _say_what_is_needed(self) -> None:
        """Nothing, if the task has set its own cap, or has raised the error itself."""
        if self._retry.fits_with_margin is None or self._meter.allocator.cap != self.call.cap:
            return
        if not (need := self._retry.need()):
            self._warn("how much it needs is not known: given more memory, it failed or went on for too long")
            return
        self.send(Columns(needed_bytes=need.enough))
        if need.at_least < need.enough:
            self._warn(f"needed_bytes is enough, but as little as {show_bytes(need.at_least)} might do")

    def _explain_time(self, step_times: list[float]) -> None:
        self._times = self._clock.explain(step_times)
        own = self._times[self._timeline.gpus[0]]
        self.send(Columns(device_s=own.device_s, bound=own.bound))
        for text in own.warnings:
            self._warn(text)

    def _say_what_it_holds_for(self) -> None:
        """Nothing, if the cap has made a difference, or the task has set its own."""
        allocator, cap = self._meter.allocator, self.call.cap
        demand = max(allocator.highest_demand, allocator.lifetime_peak_reserved)
        if allocator.cap == cap and (cap is None or demand <= cap):
            self._gpu.ask(lambda gpu: gpu.is_before_ampere and gpu.name)  # the row warns of what such a card lacks
            self.send(HoldsFor(self._gpu.alike, math.ceil(demand / (1 - MARGIN)) + 1, self._times))

    def _is_close(self, cap: int) -> bool:
        if self._status == Status.OOM:
            return bool(self._retry.fits_with_margin)
        lower = int(cap * (1 - MARGIN))
        if self._meter.allocator.lifetime_peak_reserved <= lower:
            return False
        return not fits(self._meter.ledger.log, type(self._meter.allocator)(lower))


def _is_own_time(name: str, value: Any) -> bool:
    return is_timed(name) and not isinstance(value, ByCard)


def _holds_time(value: Any) -> bool:
    return any(map(_holds_time, value)) if isinstance(value, list) else isinstance(value, ByCard)


def _without_made_up(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_made_up(item) for item in value]
    return None if is_made_up(value) else value


def _holds_number(value: Any) -> bool:
    return any(map(_holds_number, value)) if isinstance(value, list) else type(value) in (bool, int, float)
