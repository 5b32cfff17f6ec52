"""Runs one trial as an ordinary process, with the terminal, so that a debugger works."""

import dataclasses
import os
import pdb
import pickle
import signal
import sys
import tempfile
from collections.abc import Mapping
from typing import NoReturn

from ..machine import processes
from ..protocol.cards import GpuSpec
from ..protocol.orders import Launch
from ..protocol.results import RankResult
from ..protocol.status import SETTLED
from ..units import show_bytes
from .scratch import reserve_scratch_directory


def become(launch: Launch, env: Mapping[str, str], post_mortem: bool) -> NoReturn:
    """Replace this process: the trial's variables must be there before any import."""
    mailbox = tempfile.TemporaryFile()  # noqa: SIM115
    pickle.dump((launch, post_mortem), mailbox)
    mailbox.seek(0)
    os.set_inheritable(mailbox.fileno(), True)
    command = processes.python(__name__, mailbox.fileno())
    os.execve(command[0], command, dict(env))


def main() -> None:
    with os.fdopen(int(sys.argv.pop()), "rb") as mailbox:
        launch, post_mortem = pickle.load(mailbox)
    if not isinstance(launch.device, GpuSpec):
        sys.exit(_run_trial(launch, post_mortem))
    # A prediction runs in a fork, so that this process stays outside its sandbox and can clean up.
    with reserve_scratch_directory(is_prediction=True) as scratch:
        parent = os.getpid()
        if (pid := processes.fork()) == 0:
            try:
                processes.die_with_parent(parent)
                os._exit(_run_trial(dataclasses.replace(launch, scratch=scratch), post_mortem))
            finally:
                os._exit(1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the trial and its debugger
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    sys.exit(exit_code)


def _run_trial(launch: Launch, post_mortem: bool) -> int:
    """Return the exit code."""
    from . import child

    result = RankResult()
    on_failure = (lambda error: pdb.post_mortem(error.__traceback__)) if post_mortem else None
    child.run(launch, result.apply, lambda: os._exit(_report(result)), on_failure)
    return _report(result)


def _report(result: RankResult) -> int:
    """Print how the trial ended, and return the exit code."""
    columns = result.columns
    details = [
        columns.stage and f"in {columns.stage}",
        columns.error,
        columns.stopped_early and "stopped early,",
        columns.peak_allocated_bytes and f"peak {show_bytes(columns.peak_allocated_bytes)}",
    ]
    print(f"{columns.status}:", *filter(None, details), *(f"{n}={v}" for n, v in result.metrics.items()), flush=True)
    return 0 if columns.status in SETTLED else 1


if __name__ == "__main__":
    main()
