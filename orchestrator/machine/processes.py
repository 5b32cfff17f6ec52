"""Starting helper interpreters, and making sure that no process outlives its reason."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
import warnings
from typing import Any, NoReturn

import psutil

_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36
_ORPHAN_CHECK_SECONDS = 0.5
_RESOURCE_TRACKER_TIMEOUT_S = 2


def python(module: str, *arguments: object) -> list[str]:
    """The command that runs a module. Without -P, a checkout in the working directory would hide the package."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def fork() -> int:
    with warnings.catch_warnings(action="ignore"):  # Python warns of native threads, which were found harmless
        return os.fork()


def pipe_of_child_exits() -> int:
    """A descriptor that becomes readable when a child exits, so that `select` can wait for that too."""
    woken, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    return woken


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def die_with_parent(parent: int, how: signal.Signals = signal.SIGKILL) -> None:
    """Linux sends the signal when the thread that started this process ends. Elsewhere, a thread of ours does."""
    _prctl(_SET_PARENT_DEATH_SIGNAL, how)
    if os.getppid() != parent:
        os._exit(1)
    if sys.platform != "linux":
        threading.Thread(target=_signal_once_orphaned, args=(parent, how, threading.get_ident()), daemon=True).start()


def _signal_once_orphaned(parent: int, how: signal.Signals, thread: int) -> None:
    while os.getppid() == parent:
        time.sleep(_ORPHAN_CHECK_SECONDS)
    signal.pthread_kill(thread, how)


def adopt_orphans() -> None:
    """Descendants whose parent dies become our children, even after setsid, so `end_children` finds them."""
    _prctl(_SET_CHILD_SUBREAPER, 1)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def end_children() -> None:
    """Kill and collect every descendant. Resource trackers first get _RESOURCE_TRACKER_TIMEOUT_S to exit."""
    tracker_timeout_s = _RESOURCE_TRACKER_TIMEOUT_S
    while True:
        try:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            # Children before their parents: if we are killed halfway, one that can finish the work still lives.
            trackers = []
            for child in reversed(psutil.Process().children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    if tracker_timeout_s and _is_resource_tracker(child):
                        trackers.append(child)
                    else:
                        child.kill()
            if trackers:
                psutil.wait_procs(trackers, tracker_timeout_s)
                tracker_timeout_s = 0
            else:
                os.waitpid(-1, 0)
        except ChildProcessError:
            return


def _is_resource_tracker(process: psutil.Process) -> bool:
    """Return whether this is multiprocessing's tracker, which unlinks named semaphores once their users have died.

    Killing it would leave those of every spawn or forkserver DataLoader in /dev/shm.
    """
    return any(".resource_tracker import main" in argument for argument in process.cmdline())


def leave(*_: Any) -> NoReturn:
    """Exit, with no descendant left. It also serves as a signal's handler."""
    end_children()
    os._exit(0)
