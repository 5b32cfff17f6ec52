"""A process that runs the local executor's orders, one at a time, as a Ray worker does for measured trials."""

import contextlib
import signal
import sys
from multiprocessing.connection import Connection

from ..machine import processes
from .run_order import run_order


def main() -> None:
    socket, parent = map(int, sys.argv[1:])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # unwinding ends the trial, and removes its folder
    processes.die_with_parent(parent, signal.SIGTERM)
    with Connection(socket) as driver, contextlib.suppress(EOFError, ConnectionError):
        while True:
            order, trials_at_once = driver.recv()
            driver.send(run_order(order, trials_at_once))


if __name__ == "__main__":
    main()
