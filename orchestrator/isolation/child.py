"""The forked process of one trial, or of one of its ranks."""

import contextlib
import ctypes
import faulthandler
import gc
import itertools
import os
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from ..machine import processes
from ..measure.runner import TrialRunner
from ..protocol.cards import GpuSpec
from ..protocol.messages import Finished, Message, Send, Update
from ..protocol.orders import Launch
from ..reads import scope
from ..reads.watch import Watch
from . import streams


def run(
    launch: Launch, send: Send, leave: Callable[[], NoReturn], on_failure: Callable[[BaseException], None] | None = None
) -> None:
    """Run the trial in this process. If the task cannot be made to return, `leave` is called from inside it."""
    if os.getcwd() != launch.call.cwd:
        os.chdir(launch.call.cwd)
    gc.collect()  # the collector then runs at the same moments in every trial, whatever the server did before
    if isinstance(launch.device, GpuSpec):
        from ..prediction.runner import PredictionRunner

        PredictionRunner(launch, send, launch.device).run(leave, on_failure)
    else:
        TrialRunner(launch, send).run(leave, on_failure)


def main(launch: Launch, watch: Watch | None, server: int, log: int, messages: int, journal: int) -> NoReturn:
    try:
        _detach(server, log)
        if launch.visible_devices is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = launch.visible_devices
        me, lock = os.getpid(), threading.Lock()

        def send(update: Update) -> None:
            if os.getpid() != me:  # a process that the task forked must send nothing
                return
            view = memoryview(streams.frame(Message(launch.rank, update)))
            with lock:
                while view:
                    view = view[os.write(messages, view) :]

        def leave() -> NoReturn:
            _flush()
            if os.getpid() != me:
                os._exit(1)
            # From the end: going through every name would make a fork copy each page that holds one.
            new_modules = list(itertools.islice(reversed(sys.modules), max(len(sys.modules) - inherited_modules, 0)))
            send(Finished(new_modules[::-1]))
            while True:  # until it is killed: NVML can size a process only while it lives
                time.sleep(60)

        inherited_modules = len(sys.modules)
        if watch:
            watch.add_rules(scope.of_trial(launch))
            watch.write_to(journal)
        run(launch, send, leave)
        leave()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _detach(server: int, log: int) -> None:
    os.setsid()
    processes.die_with_parent(server)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # if the kernel must kill something, let it be the trial
    # A trial is killed in the end, so multiprocessing's tracker would report its semaphores as leaked in the log.
    sys.warnoptions.append("ignore:resource_tracker")
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR1, 2)  # the watchdog asks where a trial hangs


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    ctypes.CDLL(None).fflush(None)
