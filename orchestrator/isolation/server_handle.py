"""The warm servers of one worker: starts them, keeps them fit to fork, and replaces them when they are not."""

import contextlib
import tempfile
from collections.abc import Mapping
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle

from ..machine.helpers import Command, Helper
from ..protocol.orders import Launch, ServerSettings, TaskCall, ZygoteAddress
from ..protocol.task import TaskRef
from . import preload
from .server_requests import Exited, Imported, ImportLibraries, ImportTask, Started, StartTrial, StopTrial

_MOST_SERVERS = 3
_IMPORT_SECONDS = 600


class ServerDied(RuntimeError):
    pass


class WarmServer:
    def __init__(self, settings: ServerSettings, env: Mapping[str, str]) -> None:
        self._settings, self._env = settings, env
        self._process: Helper | None = None
        self._wanted: dict[str, None] = {}
        self._avoided: set[str] = set()
        self._loaded: set[object] = set()

    def prepare(self, call: TaskCall, zygote: ZygoteAddress | None) -> list[str]:
        """Be ready to fork a trial of this call. Returns notes on what cannot be imported ahead."""
        notes: list[str] = []
        ref = call.task
        if ref not in self._loaded or ref.built_in:
            self._wanted |= dict.fromkeys(preload.mentioned(ref, self._settings.predicts, call.arguments.values()))
        while True:
            if self._process is None or self._process.wait(0) is not None:
                self._start(zygote.path if zygote and zygote.settings == self._settings else None)
            if not (problem := self._import(ref)):
                return notes
            self.close()
            self._avoided.add(problem[0])
            notes.append(f"{problem[0]} is imported afresh by each trial, which is slower: {problem[1]}")

    def learn(self, modules: list[str]) -> None:
        """A trial imported these. The ones that are part of a known library will be there for the next."""
        self._wanted |= dict.fromkeys(name for name in modules if name.partition(".")[0] in preload.LIBRARIES)

    def _import(self, ref: TaskRef) -> tuple[str, str] | None:
        """The library or task whose import left the server unfit to fork, and why; None if all went well."""
        missing = [name for name in self._wanted if name not in self._loaded]
        for library in preload.LIBRARIES:
            names = [name for name in missing if name.partition(".")[0] == library]
            if (
                names
                and library not in self._avoided
                and (why := self._try(ImportLibraries(names, self._settings.capability)))
            ):
                return library, why
        self._loaded.update(missing)
        if ref not in self._loaded:
            # A user's module may ask for a GPU as it is imported, and a prediction pretends one only after the fork.
            ahead = ref.name not in self._avoided and (ref.built_in or not self._settings.predicts)
            if why := self._try(ImportTask(ref, ahead)):
                if not ahead:
                    raise ServerDied(why)
                return ref.name, why
            self._loaded.add(ref)
        return None

    def _start(self, zygote: str | None) -> None:
        self.close()
        self.connection, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        command = Command(f"{__package__}.server", self._env, self._settings.cwd)
        with theirs:
            self._process = Helper(command, theirs.fileno(), self._output.fileno(), zygote)
        if why := self._try(ImportLibraries(preload.base(self._settings.predicts))):
            raise ServerDied(why)

    def _try(self, request: ImportLibraries | ImportTask) -> str | None:
        """Returns why the server can no longer be forked, if it cannot."""
        try:
            self.connection.send(request)
            if not self.connection.poll(_IMPORT_SECONDS):
                return f"importing takes over {_IMPORT_SECONDS} s"
            reply: Imported = self.connection.recv()
        except (EOFError, OSError):
            return self._death_notice()
        return reply.unsafe

    def _death_notice(self) -> str:
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        return f"the warm server died: {lines[-1]}" if lines else "the warm server died"

    def fork(self, launches: list[Launch], journal: int, pipes: list[int]) -> list[int]:
        """Start the ranks, and return their process ids. `pipes` holds each one's log and messages, in turn."""
        try:
            self.connection.send(StartTrial(launches))
            for descriptor in (journal, *pipes):
                send_handle(self.connection, descriptor, None)
            started: Started = self.connection.recv()
            return started.pids
        except (EOFError, OSError):
            raise ServerDied(self._death_notice()) from None

    def next_exit(self) -> Exited:
        """`connection` becomes readable when there is one."""
        exited: Exited = self.connection.recv()
        return exited

    def stop_trial(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.send(StopTrial())

    def close(self) -> None:
        if self._process is None:
            return
        process, self._process = self._process, None
        self._loaded.clear()
        self.connection.close()
        self._output.close()
        process.close()


_servers: dict[object, WarmServer] = {}


def server_for(ref: TaskRef, settings: ServerSettings, env: Mapping[str, str]) -> WarmServer:
    """One server for each environment, since variables are read at import, and for each user's module, since a
    module may change global settings. Which of several like GPUs a trial gets is decided after the fork.
    """
    variables = frozenset(item for item in env.items() if item[0] != "CUDA_VISIBLE_DEVICES" or not item[1])
    module = ref.runs_script if ref.built_in else (ref.root, ref.module)
    key = (module, variables, settings.cwd, settings.capability, settings.predicts)
    _servers[key] = _servers.pop(key) if key in _servers else WarmServer(settings, env)
    if len(_servers) > _MOST_SERVERS:
        _servers.pop(next(iter(_servers))).close()
    return _servers[key]
