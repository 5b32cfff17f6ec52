"""Notices the processes that a task starts, because no meter sees their memory and no cap limits it."""

import multiprocessing.process
import os
import re
import sys
from types import FrameType
from typing import Any

# Python's audit events that start a program, each with the position of the command among its arguments.
_STARTS = {"subprocess.Popen": 1, "os.system": 0, "os.posix_spawn": 1}
_MAY_COMPUTE = re.compile(r"python|\.(py|sh)\b|\b(torchrun|accelerate|deepspeed|mpirun|srun|uv)\b")
# These start a process on behalf of whoever called them.
_PASSES_ON = ("subprocess.", "multiprocessing.", "multiprocess.", "concurrent.", "asyncio.", "os.", f"{__name__}.")
# Their processes read data, compile or report, and put nothing on the device.
_HELPERS = (
    *("torch.utils.data.", "torch.utils.cpp_extension.", "torch._inductor.", "torchdata.", "datasets.", "triton."),
    *("wandb.", "platform.", "ctypes.", "orchestrator.prediction.retry."),
)


class Children:
    """Watches this process from `watch` on. That cannot be undone."""

    def __init__(self) -> None:
        self._started: dict[str, bool] = {}  # by name: whether it looks able to use the device

    def watch(self) -> None:
        start = multiprocessing.process.BaseProcess.start

        def note_and_start(process: Any) -> None:  # spawning one raises no audit event
            self._note("a child process", may_compute=True)
            start(process)

        multiprocessing.process.BaseProcess.start = note_and_start  # type: ignore[method-assign, assignment]
        sys.addaudithook(self._audit)

    def unseen(self, used_device: bool) -> str | None:
        """A warning, if the work may have been a child's. Where the task used no memory itself, any child may be."""
        names = [name for name, may_compute in self._started.items() if may_compute or not used_device]
        return f"the task started {names[0]}, whose memory is neither counted nor capped" if names else None

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "os.fork":
            self._note("a child process", may_compute=True)
        elif event in _STARTS:
            command = args[_STARTS[event]]
            words = list(map(os.fsdecode, command if isinstance(command, list | tuple) else [command]))
            text = " ".join(words).removeprefix("/bin/sh -c ")
            self._note(os.path.basename((text.split() or ["a program"])[0]), bool(_MAY_COMPUTE.search(text)))

    def _note(self, name: str, may_compute: bool) -> None:
        frame: FrameType | None = sys._getframe()
        while frame and _module_of(frame).startswith(_PASSES_ON):
            frame = frame.f_back
        if frame and not _module_of(frame).startswith(_HELPERS):
            self._started[name] = may_compute or self._started.get(name, False)


def _module_of(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}."
