"""What fills one trial's memory, and what to change, as lines of text."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from ..analysis.display import MARKS, SHORT_ID
from ..analysis.remedies import LASTING, Tried, remedies
from ..protocol.allocations import kind_label
from ..protocol.cards import GpuSpec, allocator_cap, cards_with_room
from ..protocol.columns import Columns
from ..protocol.status import Status
from ..protocol.task import WORLD_SIZE
from ..units import show_bytes, show_seconds

_GROUPS = 6
_SMALLEST_SHARE = 0.005
_MOSTLY = 0.75
TRIED_HEADERS = ("change", "allocated", "reserved", "saves", "step", "time an example", "fits")


def need(row: Columns, params: Mapping[str, Any]) -> str:
    """How much a predicted OOM needs, and which card has that. Empty for any other row."""
    if not (needed := row.needed_bytes):
        return ""
    lead, card = f"It would fit under a cap of {show_bytes(needed)}.", params.get("card")
    ranks = size if type(size := params.get(WORLD_SIZE)) is int else 1  # a task may have its own by that name
    if card and (allocator_cap(None, card, ranks) or 0) >= needed:
        return f"{lead} The {card} has that much, but for memory_limit."
    roomy = cards_with_room(needed, ranks)
    lead += f" The smallest card with that much is {roomy[0]}" if roomy else " No known card has that much"
    if GpuSpec.of(card).is_before_ampere:
        return f"{lead}. A newer card has other attention kernels, and for long sequences may need far less."
    return f"{lead}; its own kernels may need a little more or less." if roomy else f"{lead}."


def at_oom(row: Columns, sizes: Mapping[str, int], bars: bool = True) -> list[str]:
    """`sizes` are the bytes by kind."""
    total = sum(sizes.values())
    lines = [
        f"  {kind_label(kind):<22}{show_bytes(size):>11} {share:5.0%}  {'#' * round(30 * share) * bars}".rstrip()
        for kind, size in sizes.items()
        if (share := size / total) >= _SMALLEST_SHARE
    ]
    held = "in use" if row.device == "cpu" else "reserved"
    return [f"When memory ran out, {show_bytes(total)} were {held}:", *lines] if lines else []


def largest_groups(groups: pl.DataFrame, aligned: bool = True) -> list[str]:
    """Those that a line made: the weights and their kin say little more than their total does.

    Unless `aligned`, each is one line of text, for a page to wrap.
    """
    lines = []
    least = _SMALLEST_SHARE * sum(groups["bytes"])
    for group in groups.filter(pl.col("line").is_not_null(), pl.col("bytes") >= least).head(_GROUPS).to_dicts():
        size, shape = show_bytes(group["bytes"]), f"{group['dtype']} {group['shape']}" if group["shape"] else "blocks"
        what = f"{kind_label(group['kind'])}: {group['count']:,} x {shape}"
        has_name = bool((group["module"] or "").strip("*."))  # the layers of a bare Sequential have only numbers
        where = [f"in {group['module']}"] if has_name else []
        where.append(f"at {group['line']}")
        if aligned:
            lines += [f"{size:>12}  {what}", *(f"{'':14}{text}" for text in where)]
        else:
            lines += ["", " ".join((size, what, *where))]
    return ["The largest groups, beside the weights and their kin:", *lines] if lines else []


def advice(row: Columns, params: Mapping[str, Any], sizes: Mapping[str, int], folder: str) -> list[str]:
    """`folder` is for the command that predicts the changes."""
    found, ran_out = remedies(row, params, sizes), row.status == Status.OOM
    lines = [f"  {each}, for {each.target} ({show_bytes(each.size)})" for each in found]
    lines = ["To need less:", *lines] if lines else []
    command = f"vramsweep show {folder} {str(row.trial_id)[:SHORT_ID]} --try-changes"
    if any(each.is_a_setting for each in found):
        lines.append(f"To predict each change: {command}")
    elif ran_out and not sizes and row.stage != "load":
        lines.append(f"What filled the memory was not seen. To predict what would help: {command}")
    lasting = sum(sizes.get(kind, 0) for kind in LASTING)
    if ran_out and row.stage == "load":
        lines.append("The model does not load. Quantisation, a narrower dtype or sharding makes it smaller.")
    elif ran_out and lasting > _MOSTLY * sum(sizes.values()):
        lines.append(f"Weights, gradients and optimizer state hold {show_bytes(lasting)}. To make those smaller,")
        lines.append("use quantisation, adapters, a leaner optimizer or sharding over several GPUs.")
    return lines


def tried_cells(tried: Tried, unchanged: Tried) -> list[Any]:
    """Under TRIED_HEADERS."""
    name = "all of these" if len(tried.changes) > 1 else str(tried.changes[0]) if tried.changes else "none"
    own, before = tried.columns, unchanged.columns
    if own.status != Status.OK:
        return [name, "", "", "", "", "", str(own.status)]
    saves = cost = ""
    if tried.changes and own.peak_reserved_bytes is not None and before.peak_reserved_bytes is not None:
        less = before.peak_reserved_bytes - own.peak_reserved_bytes
        saves = "-" * (less < 0) + show_bytes(abs(less))
    if tried.changes and own.step_s and before.step_s:
        cost = f"{own.step_s / tried.examples / (before.step_s / unchanged.examples) - 1:+.0%}"
    step = MARKS["source"][0] + show_seconds(own.step_s) if own.step_s else ""
    fits = {True: "barely" if tried.close else "yes", False: "no", None: ""}[tried.fits]
    peaks = (show_bytes(peak or 0) for peak in (own.peak_allocated_bytes, own.peak_reserved_bytes))
    return [name, *peaks, saves, step, cost, fits]
