"""The warm server: has imported the slow libraries, never touches CUDA, and forks each trial's ranks.

It has one thread and speaks over one socket. When that socket closes, it kills all that it started and exits.
"""

import contextlib
import gc
import os
import select
import signal
import sys
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from types import ModuleType
from typing import assert_never

from ..machine import processes
from ..protocol.orders import Launch
from ..protocol.task import TaskRef
from ..reads import native_readers, scope
from ..reads.watch import Watch
from . import preload
from .server_requests import Exited, Imported, ImportLibraries, ImportTask, Started, StartTrial, StopTrial


class Server:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._watch: Watch | None = None
        self._woken = processes.pipe_of_child_exits()

    def serve(self) -> None:
        while True:
            request: ImportLibraries | ImportTask | StartTrial | StopTrial = self._connection.recv()
            try:
                match request:
                    case ImportLibraries(names, capability):
                        preload.import_libraries(names, capability)
                        self._connection.send(Imported())
                    case ImportTask(task, with_module):
                        self._import_task(task, with_module)
                        self._connection.send(Imported())
                    case StartTrial(launches):
                        self._follow(self._fork(launches))
                    case StopTrial():
                        pass
                    case _:
                        assert_never(request)
            except preload.Unsafe as reason:
                self._connection.send(Imported(unsafe=str(reason)))
                return

    def _import_task(self, ref: TaskRef, with_module: bool) -> None:
        # The other built-in tasks read only a model's files, which the driver knows.
        if self._watch is None and (ref.runs_script or not ref.built_in):
            self._watch = Watch(scope.of_task(ref), os.getcwd())
            native_readers.install()
            for module in list(sys.modules.values()):  # a library that is not installed, but on the PYTHONPATH
                if isinstance(module, ModuleType):
                    self._watch.note("read", object.__getattribute__(module, "__dict__").get("__file__"))
        if with_module:
            preload.import_task(ref)

    def _fork(self, launches: list[Launch]) -> list[int]:
        from . import child

        journal = self._receive_descriptor()
        gc.freeze()  # a collection in the trial then touches none of the server's pages
        me, pids = os.getpid(), []
        for launch in launches:  # one rank's pipes at a time, so that no other inherits them
            log, messages = self._receive_descriptor(), self._receive_descriptor()
            if (pid := processes.fork()) == 0:
                self._connection.close()
                child.main(launch, self._watch, me, log, messages, journal)
            pids.append(pid)
            os.close(log)
            os.close(messages)
        os.close(journal)
        self._connection.send(Started(pids))
        return pids

    def _receive_descriptor(self) -> int:
        descriptor = recv_handle(self._connection)
        os.set_inheritable(descriptor, False)
        return descriptor

    def _follow(self, pids: list[int]) -> None:
        living = dict(enumerate(pids))
        while True:
            for rank, pid in list(living.items()):
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    del living[rank]
                    if not living:
                        processes.end_children()
                    self._connection.send(Exited(rank, os.waitstatus_to_exitcode(ended[1])))
            if not living:
                return
            if self._woken in select.select([self._connection.fileno(), self._woken], [], [])[0]:
                os.read(self._woken, 4096)
            else:
                self._connection.recv()
                for pid in living.values():
                    os.kill(pid, signal.SIGKILL)


def main(channel: int, keeper: int) -> None:
    # The keeper may be killed, as by a Ray worker that exits. Whichever of the two outlives the other cleans up.
    processes.adopt_orphans()
    processes.die_with_parent(keeper, signal.SIGTERM)
    with contextlib.suppress(EOFError, ConnectionError):
        Server(Connection(channel)).serve()
    processes.leave()
