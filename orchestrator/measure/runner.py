"""Runs one task to its end in this process, and sends its figures and its status."""

import itertools
import random
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

import torch

from ..protocol.allocations import Allocations
from ..protocol.cards import SHARING_HOST_MEMORY, GpuSpec
from ..protocol.columns import Columns
from ..protocol.messages import (
    MemoryUnseen,
    Metrics,
    OomHandled,
    OomRaised,
    ReservedAtEnd,
    RowWarning,
    SavedFile,
    Send,
)
from ..protocol.orders import Launch
from ..protocol.status import Status
from ..signatures import importing, type_hints
from . import allocator_variables, hub_kernels, instruments, metrics, oom
from .children import Children
from .cuda import CudaMeter
from .emulated_losses import without_losses
from .process_group import ProcessGroups
from .recorder import Recorder
from .trial import Skipped, Trial
from .version_warnings import get_version_warnings

SNAPSHOT = "snapshot.pickle"

TaskFunction = Callable[..., Any]


class _Stopped(BaseException):
    """Raised by `Trial.stop`. It is not an Exception, so `except Exception` does not catch it."""


class TrialRunner:
    """Measures on a real device. Prediction overrides the public methods below `run`."""

    def __init__(self, launch: Launch, send: Send) -> None:
        self.launch, self.call = launch, launch.call
        self.send = without_losses(send) if self.emulates_peers and (self.call.world_size or 1) > 1 else send
        self._groups: ProcessGroups | None = None
        self._children = Children()
        self._stopped = False

    def run(self, leave: Callable[[], NoReturn], on_failure: Callable[[BaseException], None] | None = None) -> None:
        """No exception of the task's gets out. `leave` ends the process, for a task that will not be stopped."""
        recorder = None
        try:
            allocator_settings = allocator_variables.settings()
            self._become_rank()
            hub_kernels.record_replaced_layers(self.send)
            task = self.load_task()
            recorder = self.make_recorder()
            recorder.stop = partial(self._stop, recorder, leave)
            trial = self.make_trial(recorder)
            _warn_of_card(trial, self.call.params, on_real_gpu=isinstance(recorder.meter, CudaMeter))
            self._warn_of_torch_version(trial)
            _seed(self.call.params["seed"])
            if self._groups and self.call.world_size and not self.call.task.runs_script:
                self._groups.join()
            if not self.call.task.steady:  # those start no process, and need not pay for the watching
                self._children.watch()
                allocator_variables.follow(recorder.meter, self.send, allocator_settings)
            returned = self.call_task(task, trial)
            if not self._stopped:
                self._succeed(recorder, lambda: self.metrics_of(returned, trial), stopped_early=False)
        except Skipped as reason:
            self.end(Columns(status=Status.SKIPPED, error=str(reason)))
        except BaseException as error:
            self.end(failure := _failure_under(recorder, error) if recorder else _failure(error))
            if recorder and failure.status == Status.OOM:
                self._explain(partial(recorder.allocations_at_oom, error))
            traceback.print_exception(error, file=sys.__stderr__)
            if on_failure:
                on_failure(error)
        self.wind_up(recorder)

    @property
    def emulates_peers(self) -> bool:
        return self.call.emulates_peers

    def load_task(self) -> TaskFunction:
        return type_hints.bind(importing.load_function(self.call.task))

    def make_recorder(self) -> Recorder:
        params, asked = self.call.params, self.call.for_torch
        if asked and asked.split(".")[:2] != torch.__version__.split(".")[:2]:
            self.send(RowWarning(f"for_torch only steers predictions: this was measured on torch {torch.__version__}"))
        if self.call.launch_s:
            self.send(RowWarning("launch_s only steers predictions: this was measured, at this host's own speed"))
        recorder = Recorder(instruments.for_real_device(self.launch), self.send, params["warmup"], params["steps"])
        if self.launch.snapshot and not recorder.meter.has_history:
            self.send(RowWarning("no snapshot was saved: only PyTorch's native allocator keeps a record of its blocks"))
        return recorder

    def make_trial(self, recorder: Recorder) -> Trial:
        return Trial(recorder, self.launch.scratch, self.launch.rank, self.call.world_size or 1)

    def call_task(self, task: TaskFunction, trial: Trial) -> Any:
        try:
            return task(trial, **self.call.arguments)
        except BaseException:
            if not self._stopped:  # otherwise the result has been sent, however the task took being stopped
                raise
            return None

    def metrics_of(self, returned: Any, trial: Trial) -> dict[str, Any]:
        return metrics.to_columns(returned, self.call.params, trial.warn)

    def end(self, columns: Columns) -> None:
        """Send the columns that hold the status."""
        self.send(columns)

    def wind_up(self, recorder: Recorder | None) -> None:
        """The last that is done, after the status has been sent."""
        if recorder and (snapshot := recorder.meter.snapshot()):
            self.send(SavedFile(SNAPSHOT, snapshot))

    def _warn_of_torch_version(self, trial: Trial) -> None:
        is_predicted = isinstance(self.launch.device, GpuSpec)
        version = (is_predicted and self.call.for_torch) or torch.__version__
        for text in get_version_warnings(self.call.params["card"], self.call.world_size, version):
            trial.warn(text)

    def _become_rank(self) -> None:
        if not (self.call.world_size or self.emulates_peers):
            return
        self._groups = ProcessGroups(self.launch, self.emulates_peers, lambda text: self.send(RowWarning(text)))
        if self.emulates_peers or (ranks := self.call.real_ranks) == 1:
            return
        oom.count_raised(torch.OutOfMemoryError, partial(self._tell_of_oom, itertools.count()))
        if self.launch.device == "cpu":  # the trial's cores are shared out
            torch.set_num_threads(threads := max(torch.get_num_threads() // ranks, 1))
            self.send(Columns(cpu_threads=threads))

    def _tell_of_oom(self, numbers: Iterator[int], error: BaseException) -> None:
        self.send(OomRaised(number := next(numbers), oom.describe_whole(error)))
        # From a thread, because the collector may drop the error in the middle of another message.
        weakref.finalize(error, threading.Thread(target=self.send, args=(OomHandled(number),)).start)

    def _succeed(self, recorder: Recorder, get_metrics: Callable[[], dict[str, Any]], stopped_early: bool) -> None:
        if self._groups and not self._groups.any_made and (self.call.world_size or 1) > 1:
            self.send(RowWarning("the script never joined a process group, so each rank ran it as one GPU alone would"))
        figures = recorder.figures()
        recorder.meter.watch(False)
        self.send(Metrics(get_metrics()))
        self.send(ReservedAtEnd(recorder.meter.reserved()))
        figures.update(Columns(status=Status.OK, stopped_early=stopped_early, caught_ooms=recorder.meter.ooms()))
        self._explain(partial(recorder.allocations_at_peak, figures))
        self.end(figures)
        used_device = bool(recorder.meter.allocations())
        if warning := self._children.unseen(used_device):
            self.send(RowWarning(warning))
            if not used_device:
                self.send(MemoryUnseen())

    def _explain(self, work_out: Callable[[], Allocations]) -> None:
        """This looks through the task's own objects, and whatever those raise must not cost the row its figures."""
        try:
            self.send(work_out())
        except Exception as error:
            self.send(RowWarning(f"what fills the memory could not be worked out: {oom.describe_whole(error)}"))

    def _stop(self, recorder: Recorder, leave: Callable[[], NoReturn]) -> NoReturn:
        """The result is sent at once: what the task's handlers do next is no part of the job."""
        if self._stopped:
            self.wind_up(recorder)
            leave()
        self._succeed(recorder, dict, stopped_early=True)
        self._stopped = True
        raise _Stopped


def _seed(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)


def _failure_under(recorder: Recorder, error: BaseException) -> Columns:
    ooms = recorder.meter.ooms()
    failure = _failure(recorder.meter.real_cause(error))
    failure.stage = recorder.stage_of(error)
    failure.caught_ooms = max(ooms - (failure.status == Status.OOM), 0)  # it did not go on from the last
    return failure


def _failure(error: BaseException) -> Columns:
    if found := oom.find(error):
        status, cause = found
        requested = oom.requested_bytes(oom.message_of(cause))
        return Columns(status=status, error=oom.describe_whole(cause), oom_requested_bytes=requested)
    if isinstance(error, SystemExit):
        code = int(error.code) % 256 if isinstance(error.code, int) else int(error.code is not None)
        text = f"the task called sys.exit({error.code!a})"
        return Columns(status=Status.CRASHED, error=text, exit_code=code)
    text = oom.describe_whole(error)
    # A library may wrap the real fault in a vague one, as transformers does with a failed import.
    if error.__cause__ and oom.message_of(error.__cause__).strip() not in text:
        text = f"{text} (caused by {oom.describe_whole(error.__cause__)})"
    return Columns(status=Status.ERROR, error=text)


def _warn_of_card(trial: Trial, params: dict[str, Any], on_real_gpu: bool) -> None:
    """A GPU that stands in for an old card runs its own newer kernels. A prediction chooses the card's."""
    card = params["card"]
    if card in SHARING_HOST_MEMORY and not params["memory_limit"]:
        trial.warn(f"a {card} shares its memory with the host, whose own needs are not counted; set memory_limit")
    if card and GpuSpec.of(card).is_before_ampere:
        used = [value for value in params.values() if isinstance(value, str)]
        if "bfloat16" in used:
            trial.warn(f"a real {card} has no bfloat16; use float16")
        if any(value.startswith("flash_attention") for value in used):
            trial.warn(f"a real {card} has no flash attention")
        elif "sdpa" in used and on_real_gpu:
            trial.warn(f"a real {card} has no flash attention, so sdpa may need more memory there")
