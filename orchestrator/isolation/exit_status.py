"""The status of a trial that could not say it itself, or that needs a second look."""

import re
import signal

from ..measure import oom
from ..protocol.cards import NEIGHBOUR_BYTES, OUTSIDE_BYTES
from ..protocol.columns import Columns
from ..protocol.status import Status
from ..units import MIB

_LAST_LINES = 6
_COMPLAINT = re.compile(r"(\S+: )?error:", re.IGNORECASE)  # such as "train.py: error: unrecognized arguments"
_FULL_WITHIN_BYTES = 256 * MIB


def of_death(code: int | None, log: bytes, kernel_killed: bool) -> Columns:
    """For a trial whose process ended before it sent a status. `code` is None if its server died with it."""
    if code is None:
        return Columns(status=Status.CRASHED, error="the warm server died while the trial ran")
    if code < 0:
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        columns = Columns(status=Status.CRASHED, signal=name, error=f"killed by {name}")
    else:
        columns = Columns(status=Status.CRASHED, exit_code=code, error=f"exited with code {code}")
    if code == -signal.SIGKILL and kernel_killed:
        columns.status, columns.error = Status.HOST_OOM, "killed by the kernel for lack of host memory"
    elif code > 0 or code == -signal.SIGABRT:
        columns.update(of_log(log, columns.error))
    return columns


def of_log(log: bytes, error: str | None) -> Columns:
    """What the trial printed just before it exited with `error`, if that says more.

    Native libraries print an OOM, and a parser of arguments its complaint, and then exit with a bare number.
    """
    before_stacks = log.decode(errors="replace").partition("Fatal Python error")[0]
    last_first = [line.strip() for line in reversed(before_stacks.strip().splitlines()[-_LAST_LINES:])]
    for line in last_first:
        if status := oom.status_of_text(line):
            return Columns(status=status, error=line, oom_requested_bytes=oom.requested_bytes(line))
    complaint = next((line for line in last_first if _COMPLAINT.match(line)), None)
    return Columns(error=f"{error} after printing: {complaint}") if complaint else Columns()


def of_card(columns: Columns, used: int | None, total: int, cap: int | None) -> Columns:
    """What the card's state adds: `used` is all that it held as the trial ended, if the trial lived to be asked."""
    is_full = used is not None and total - used < _FULL_WITHIN_BYTES
    hidden_oom = columns.status == Status.ERROR and oom.is_suspect(columns.error or "") and is_full
    if columns.status != Status.OOM and not hidden_oom:
        return Columns()
    others = columns.neighbour_bytes or 0
    requested = columns.oom_requested_bytes or 0
    own = max(used - others, 0) if used is not None else 0
    # It is the neighbour's doing only if the request found no room, and would have found it on an empty card.
    had_room = used is not None and requested and total - used > requested + _FULL_WITHIN_BYTES
    hopeless = own + requested > min(total, cap + 2 * OUTSIDE_BYTES if cap else total)
    return Columns(status=Status.OOM, neighbour_oom=others > NEIGHBOUR_BYTES and not had_room and not hopeless)
