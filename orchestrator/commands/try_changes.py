"""Predicts a stored trial again with each change that its `allocations` call for. Nothing is recorded."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from ..analysis.kinds import bytes_by_kind, sizes_in
from ..analysis.remedies import Remedy, Tried, remedies
from ..errors import InputError, RunError
from ..executors import calibrations
from ..executors.run_order import run_order
from ..executors.shared_traces import with_times_of
from ..present.terminal.output import say, warn
from ..present.terminal.tried_changes import print_tried
from ..protocol.allocations import Allocations
from ..protocol.cards import CARDS, DEFAULT_CARD, GpuSpec, allocator_cap, known_card, own_card
from ..protocol.columns import Columns
from ..protocol.orders import Order, TaskCall
from ..protocol.results import TrialResult
from ..protocol.status import Status
from ..results import layout, parts
from ..results.tables import Results
from ..schedule.rows import call_in
from ..sweep.options import Options


def try_changes(folder: Path, results: Results, trial: dict[str, Any]) -> None:
    """Prints the trial as it is, each change alone, and all of them together."""
    row = Columns.from_row(trial)
    stored = parts.read_all(folder / layout.PARTS)[0].filter(row_id=row.row_id)
    if stored.is_empty():
        raise InputError(f"{folder}: holds only the tables; predicting a trial again needs its folder {layout.PARTS}")
    call = call_in(stored.row(0, named=True))
    card = call.params["card"] or known_card(row.gpu_name, row.gpu_total_bytes)
    gpu = GpuSpec.of(card)
    if not card and row.gpu_total_bytes:
        warn(f"{row.gpu_name} is not a known card: only its capacity applies, with the {gpu.name}'s kernels and speed")
        card = own_card("measured", row.gpu_total_bytes, DEFAULT_CARD)
    cap = allocator_cap(call.params["memory_limit"], card, call.world_size)
    call = dataclasses.replace(call.drop_weights(), peers="real")

    say(f"Predicting on {gpu.name} ...")
    unchanged, whole = _try(call, [], gpu, cap)
    if whole.status != Status.OK:
        raise RunError(f"the trial cannot be predicted: {whole.columns.error}")
    # An OOM may come long before the peak, which then calls for more changes.
    at_peak = bytes_by_kind((group.kind, group.bytes) for group in (whole.allocations or Allocations([])).groups)
    own = sizes_in(results.tables["allocations"].filter(row_id=row.row_id))
    called_for = [
        *remedies(row, call.params, own),
        *remedies(dataclasses.replace(whole.columns, task=row.task), call.params, at_peak),
    ]
    changes = list({str(each): each for each in called_for if each.is_a_setting}.values())
    tried = [_try(call, [each], gpu, cap)[0] for each in changes]
    if len(possible := [each.changes[0] for each in tried if each.columns.status == Status.OK]) > 1:
        tried.append(_try(call, possible, gpu, cap)[0])
    print_tried(gpu.name, [unchanged, *tried], row)


def _try(call: TaskCall, chosen: list[Remedy], gpu: GpuSpec, cap: int | None) -> tuple[Tried, TrialResult]:
    """It is predicted with no cap, so that one that does not fit has figures too."""
    params = {name: value for each in chosen for name, value in each.params.items()}
    env = (call.params["env"] or {}) | {name: value for each in chosen for name, value in each.env.items()}
    changed = call.params | params | {"env": env or None, "card": None}
    call = dataclasses.replace(call, arguments=call.arguments | params, params=changed)
    free = _predict(call, gpu, None)
    fits, close = None, False
    if cap and free.status == Status.OK:
        if free.holds_for and cap >= free.holds_for.lowest_cap:
            fits = True
        elif max(free.columns.peak_allocated_bytes or 0, free.columns.load_peak_bytes or 0) > cap:
            fits = False
        else:
            capped = _predict(call, gpu, cap)
            fits, close = capped.columns.fits, bool(capped.columns.close)
    return Tried(chosen, free.columns, fits, close, _examples(changed)), free


def _predict(call: TaskCall, gpu: GpuSpec, cap: int | None) -> TrialResult:
    order = Order(
        call=dataclasses.replace(call, params=call.params | {"memory_limit": cap}),
        device=gpu,
        limits=Options(out=Path()).limits,
        threads=1,
        calibrations=calibrations.read(CARDS),
        seeks_need=False,
    )
    result = run_order(order, 1)
    assert isinstance(result, TrialResult)
    return with_times_of(gpu, result)


def _examples(params: dict[str, Any]) -> int:
    """In one step, as far as a remedy can change their number."""
    return math.prod(params[name] for name in ("batch_size", "accumulation") if type(params.get(name)) is int)
