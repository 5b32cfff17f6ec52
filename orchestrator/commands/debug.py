"""Runs a stored trial again, here and in the foreground. Nothing is recorded."""

import dataclasses
import os
from pathlib import Path
from typing import Literal, NoReturn

from ..analysis.selection import find_rows
from ..errors import InputError
from ..executors.assets import AssetFinder, Missing
from ..executors.local import expected_settings
from ..executors.spill_guard import SpillGuard
from ..isolation import foreground
from ..isolation.environment import environment
from ..machine import hardware
from ..present.terminal.output import say
from ..protocol.cards import GpuSpec
from ..protocol.orders import Launch, ServerSettings, TaskCall
from ..results import layout, parts
from ..schedule.rows import call_in


def debug(folder: Path, key: str, device: Literal["cuda", "cpu"] | None, post_mortem: bool) -> NoReturn:
    rows, _ = parts.read_all(folder / layout.PARTS)
    if rows.is_empty() and (folder / "trials.parquet").is_file():
        raise InputError(f"{folder}: holds only the tables; running a trial again needs its folder {layout.PARTS} too")
    row = find_rows(rows, key, folder).row(-1, named=True)
    call, machine = call_in(row), hardware.look()
    if (call.world_size or 1) > 1:
        say(f"note: rank 0 of {call.world_size} runs alone, with emulated peers")
        call = dataclasses.replace(call, peers="emulated")
    if call.task.file and not os.path.isfile(call.task.file):
        raise InputError(f"{call.task.file} is no longer there; run the sweep from where it is now, then try again")
    if row["source"] == "predicted":
        say("note: the row was predicted, so it is predicted again" + (" and --device is ignored" if device else ""))
        _predict_again(call, post_mortem)
    device = device or row["device"] or ("cpu" if machine.why_no_cuda else "cuda")
    if device == "cuda" and machine.why_no_cuda:
        raise InputError(f"the trial needs a GPU, and {machine.why_no_cuda}; pass --device cpu to try it without")
    guard = SpillGuard(_resolve_assets(call), machine.gpus[:1] if device == "cuda" else ())
    launch = Launch(call=guard.capped_call, device=device)
    capability = machine.gpus[0].capability if device == "cuda" else None
    variables = call.params["env"] or {}
    settings = ServerSettings(threads=machine.cores, variables=variables, capability=capability, cwd=launch.call.cwd)
    foreground.become(launch, environment(settings), post_mortem)


def _predict_again(call: TaskCall, post_mortem: bool) -> NoReturn:
    call = _resolve_assets(call.drop_weights())
    launch = Launch(call=call, device=GpuSpec.of(call.params["card"]), seeks_need=False)
    foreground.become(launch, environment(expected_settings(call.params["env"] or {})), post_mortem)


def _resolve_assets(call: TaskCall) -> TaskCall:
    try:
        return AssetFinder().resolve(call)
    except Missing as problem:
        raise InputError(str(problem)) from None
