"""Trial: the object through which a task is measured."""

import contextlib
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, NoReturn

import torch

from ..protocol.columns import Columns
from ..protocol.messages import AtMost, RowWarning, Sample, SavedFile, discard_times, storable
from .metrics import NoValue
from .recorder import STEP, Recorder


class Timing(NamedTuple):
    """Median seconds of the timed steps and of the stages inside them."""

    step_s: float | None
    stages: dict[str, float]

    def rate(self, count: float, stage: str | None = None) -> float | None:
        """Things a second, given `count` things a step. With `stage`, only that stage's time counts."""
        seconds = self.stages.get(stage) if stage else self.step_s
        return count / seconds if seconds else None


class Skipped(BaseException):
    """Raised by `Trial.skip`."""


class Trial:
    """A task's first argument. vramsweep makes it; a task only uses it."""

    def __init__(self, recorder: Recorder, scratch: str | None = None, rank: int = 0, world_size: int = 1) -> None:
        self._recorder, self._send = recorder, recorder.send
        self._rank, self._world_size = rank, world_size
        self._scratch = scratch
        self._logged: Counter[str] = Counter()

    @property
    def device(self) -> torch.device:
        """Where the task must put its tensors."""
        return self._recorder.meter.device

    @property
    def rank(self) -> int:
        """This process's number among the trial's ranks, from 0."""
        return self._rank

    @property
    def world_size(self) -> int:
        """How many ranks the trial has, emulated ones included."""
        return self._world_size

    @property
    def folder(self) -> Path:
        """An empty folder for this trial alone, shared by its ranks and deleted afterwards. `save` keeps a file."""
        if self._scratch is None:
            self._scratch = tempfile.mkdtemp(prefix="vramsweep-")
        Path(self._scratch).mkdir(mode=0o700, exist_ok=True)
        return Path(self._scratch)

    @property
    def timing(self) -> Timing:
        """The times of the latest `measure` or `steps`, so far."""
        return Timing(self._recorder.step_s, self._recorder.stage_seconds)

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Give a stretch of work its own time and peak. The stage named `load` stays out of the trial's peaks."""
        with self._recorder.stage(storable(name)):
            yield

    def measure(self, step: Callable[[], object], *, stage: str = STEP, compiled: bool = False) -> Timing:
        """Call `step` to warm up, then time it. With `compiled`, a first call's extra time becomes `compile_s`.

        `stage` names the whole step, whose memory is read outside the timed stretch.
        """
        first_s = self._recorder.compile(step) if compiled else None
        for _ in self.steps(stage):
            step()
        timing = self.timing
        if first_s is not None and timing.step_s is not None:
            self._send(Columns(compile_s=max(first_s - timing.step_s, 0.0)))
        return timing

    def steps(self, stage: str = STEP, *, alike: bool = True) -> Generator[int, None, None]:
        """`measure` as a loop: each pass of `for _ in trial.steps():` is one warm-up step or one timed step.

        On a CPU, following memory slows the work, so timed steps are not followed unless `alike` is false.
        """
        return self._recorder.steps(stage, alike)

    def _repeat(self, batch: Callable[[], object], times: int) -> None:
        """For the built-in tasks: calls inside a step that are all alike, so that a prediction may replay them."""
        for _ in range(times):
            batch()

    def track(self, model: torch.nn.Module | None, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Name the weights, gradients, optimizer state and KV cache, for the breakdown of the peak."""
        self._recorder.track(model, optimizer)

    def log(self, name: str, value: Any, step: int | None = None) -> None:
        """Add a sample to `series`. Steps count up from 0 unless given."""
        name = storable(name)
        if step is not None and not -(2**63) <= step < 2**63:
            raise ValueError(f"step {step} does not fit in 64 bits")
        if not (isinstance(value, NoValue) or (isinstance(value, torch.Tensor) and value.is_meta)):
            number = value.item() if isinstance(value, torch.Tensor) else value
            self._send(Sample(name, self._logged[name] if step is None else int(step), float(number)))
        self._logged[name] += 1

    def save(self, name: str, data: Any) -> None:
        """Keep a file with the results: bytes and text as they are, a Path's contents, anything else as JSON."""
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
            raise ValueError(f"cannot save {name!r}: give a relative name without '..'")
        if isinstance(data, Path):
            data = data.read_bytes()
        elif not isinstance(data, bytes | bytearray | memoryview):
            data = (data if isinstance(data, str) else json.dumps(data, indent=1, ensure_ascii=False)).encode()
        self._send(SavedFile(str(path), bytes(data)))

    def warn(self, text: str) -> None:
        """Put a warning in the trial's row."""
        self._send(RowWarning(storable(text)))

    def discard_times(self, reason: str) -> None:
        """Make the row's times and rates null, with `reason` as a warning: the code that ran only models memory."""
        discard_times(self._send, reason)

    def skip(self, reason: str, *, at_most: Mapping[str, int] | None = None) -> NoReturn:
        """End the trial as `skipped`: these parameters describe something that cannot exist.

        `at_most` gives the highest value that a parameter could have, the others being as they are. A search over
        that parameter then goes on below it.
        """
        if at_most:
            self._send(AtMost({storable(name): int(most) for name, most in at_most.items()}))
        raise Skipped(storable(reason))

    def stop(self) -> NoReturn:
        """End the trial as `ok` with the figures so far, and mark it `stopped_early`: the job had more to do.

        It raises an exception to leave the task. If that is swallowed, a second call ends the process on the spot.
        """
        self._recorder.stop()
