"""Extends a prediction to workers that multiprocessing starts as new interpreters (spawn and forkserver).

A forked worker inherits the sandbox and the simulated GPU. A new interpreter installs both from `WorkerSettings`,
before it imports the task's main module.
"""

import base64
import multiprocessing
import os
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..protocol.cards import GpuSpec
from .errors import Untraceable
from .kernels import releases
from .kernels.traced_gpu import TracedGpu
from .meter import PredictedMeter
from .sandbox import worker_warnings
from .sandbox.sandbox import Sandbox, SandboxState
from .shims.patching import when_imported, wrap
from .timing.timeline import Timeline

_NO_MEMORY_CAP = 1  # in bytes, so that the first allocation exceeds it
_LIBRARIES = ("multiprocessing", "multiprocess")  # the second is a fork of the first that `datasets` uses
# torch would import the real Triton, which prints a leak report at exit once the simulation has replaced it.
_IMPORTS = f"import sys; sys.modules['triton'] = None; from {__name__} import initialize_worker"


@dataclass(frozen=True)
class WorkerSettings:
    gpu: GpuSpec
    torch_version: str
    world_size: int


def install(sandbox: Sandbox, settings: WorkerSettings) -> None:
    """Make every interpreter that multiprocessing starts from this process call `initialize_worker` first."""

    def spawn(original: Callable[..., int], executable: Any, argv: list[Any], descriptors: Any) -> int:
        argv = list(map(os.fsdecode, argv))
        index = argv.index("-c") + 1
        if "resource_tracker" not in argv[index]:
            payload = base64.b64encode(pickle.dumps((sandbox.get_state(), settings)))
            argv[index] = f"{_IMPORTS}; initialize_worker({payload!r}); {argv[index]}"
        return original(executable, argv, descriptors)

    for library in _LIBRARIES:
        when_imported(f"{library}.util", partial(wrap, f"{library}.util:spawnv_passfds", spawn))


def initialize_worker(payload: bytes) -> None:
    """Join the parent's sandbox, and simulate its GPU for queries and for the import of the main module."""
    state: SandboxState
    settings: WorkerSettings
    state, settings = pickle.loads(base64.b64decode(payload))
    warn = partial(worker_warnings.record, state.scratch)
    releases.select(settings.torch_version)
    timeline = Timeline([settings.gpu], {}, None)
    meter = PredictedMeter(TracedGpu(settings.gpu), timeline, _NO_MEMORY_CAP, warn, settings.world_size)

    def on_first_allocation() -> bool:
        if not getattr(multiprocessing.current_process(), "_inheriting", False):  # set while main is imported
            warn(reason := "a worker process allocates GPU memory, and only the main process is predicted")
            raise Untraceable(reason)
        warn("each worker process imports the script again and allocates GPU memory, which is not counted")
        meter.allocator.cap = None
        return True

    meter.on_out_of_memory = on_first_allocation
    install(Sandbox(state, warn), settings)
