"""Importing torch and the model libraries is most of a short sweep. It starts here, before all else that is slow."""

import os
from collections.abc import Mapping
from typing import Self

from ..isolation import preload
from ..isolation.zygote_handle import Zygote
from ..machine.helpers import Command, Helper
from ..protocol.orders import ServerSettings, ZygoteAddress
from ..protocol.task import Task, TaskRef
from ..signatures.reader import read_tasks
from ..sweep.hidden_values import reveal_secrets
from ..sweep.load import Sweep
from ..sweep.options import Options


class HeadStart:
    """Owns the command's zygote. It is started for the settings that the first trial is expected to have."""

    def __init__(self, predict: bool) -> None:
        self._predict = predict
        self._zygote: Zygote | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._zygote:
            self._zygote.close()

    def read_tasks(self, refs: list[TaskRef], env: Mapping[str, str], options: Options) -> dict[TaskRef, Task]:
        """For `load_sweep`. A user's module that imports torch is read in a fork of the zygote, to share the import."""

        def start_reader(ref: TaskRef, command: Command, channel: int, output: int) -> Helper:
            zygote = self._started(options, env) if preload.mentions_torch(ref) else None
            if zygote is None:
                return Helper(command, channel, output)
            modules = preload.shared_by(refs, self._predict)
            zygote.preload(modules if preload.mentioned(ref, self._predict) else ["torch"])
            reader = Helper(command, channel, output, zygote.address.path)
            zygote.preload(modules)
            return reader

        return read_tasks(refs, env, start_reader)

    def zygote_for(self, sweep: Sweep) -> ZygoteAddress | None:
        """None where the trials run on a cluster's nodes. It returns at once, while the imports go on."""
        points = sweep.all_points
        zygote = self._started(sweep.options, reveal_secrets(points[0].value("env")) or {}) if points else None
        if zygote is None:
            return None
        words = {value for point in points for value in point.arguments.values() if isinstance(value, str)}
        zygote.preload(preload.shared_by({point.task.ref for point in points}, self._predict, words))
        return zygote.address

    def _started(self, options: Options, env: Mapping[str, str]) -> Zygote | None:
        if self._zygote is None and (settings := self._expected_settings(options, env)):
            self._zygote = Zygote(settings, os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0])
        return self._zygote

    def _expected_settings(self, options: Options, env: Mapping[str, str]) -> ServerSettings | None:
        if self._predict:
            from ..executors import local

            return local.expected_settings(env)
        from ..executors.ray import connect

        return connect.expected_settings(options, env)
