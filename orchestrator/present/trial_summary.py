"""One trial, told in a few paragraphs."""

import re
import shlex
import textwrap
from pathlib import Path
from typing import Any

import polars as pl

from ..analysis.display import MARKS, SHORT_ID, not_seen, settings, show_value
from ..analysis.kinds import parts_of_peak, sizes_in
from ..protocol.cards import NEIGHBOUR_BYTES, is_really
from ..protocol.columns import VERSIONS, Columns
from ..protocol.status import FAILED, Status
from ..results import layout
from ..results.tables import Results
from ..units import is_timed, readable, show_bytes, show_seconds
from . import allocations

_LOG_LINES = 20
# From Python 3.13 a frame shows its whole statement, and a few such frames would fill the excerpt.
_MULTILINE_FRAME = re.compile(r'^(  File ".*\n    .*\n)(?:    .*\n){2,}', re.MULTILINE)
# From Python 3.14 a crash prints the C stack after the Python frames.
_C_STACK = re.compile(r"^Current thread's C stack trace.*\n(?:  .*\n)*", re.MULTILINE)
_WIDTH = 80
# By `stopped_early`, which rows from before that column do not have.
_WENT_WELL = {
    False: "It ran to its end",
    True: "It was stopped early, after its first updates",
    None: "It did not fail",
}
_BOUNDS = {
    "host": "It is bound by the host, which launches them more slowly than the card runs them.",
    "compute": "It is bound by the card's arithmetic.",
    "memory": "It is bound by the speed of the card's memory.",
    "communication": "It is bound by communication between the ranks.",
}
# The stack of a crash or a hang has its newest frame first, so it ends with the frames that only forked the trial.
_OUR_FRAME = re.compile(r'  File "(<frozen runpy>|.*/orchestrator/(isolation|machine)/\w+\.py)", line \d+ in ')
# These frames, with their source lines, would push the model's own out of the end of an OOM's traceback.
_PLUMBING = re.compile(
    r'^  File ".*/(orchestrator/(measure|prediction)/.*|torch/(nn/modules/module|overrides))\.py", .*\n(    .*\n)*',
    re.M,
)


def summarize(results: Results, row: dict[str, Any], folder: Path) -> str:
    own = Columns.from_row(row)
    stages = results.tables["stages"].filter(pl.col("row_id") == row["row_id"])
    groups = results.tables["allocations"].filter(row_id=row["row_id"])
    sizes = sizes_in(groups)
    params = results.params_in(row)
    paragraphs = [
        [
            f"Trial {row['trial_id']}: {row['task']} on {row['gpu_name'] or row['device'] or 'no device'}",
            settings(params),
        ],
        _outcome(own, row["card"]),
        textwrap.wrap(allocations.need(own, params), _WIDTH, break_on_hyphens=False),
        textwrap.wrap(not_seen(results.trials.filter(row_id=row["row_id"])), _WIDTH) if own.stopped_early else [],
        _loading(own),
        allocations.at_oom(own, sizes) if own.status == Status.OOM else _memory(own, sizes),
        allocations.largest_groups(groups),
        allocations.advice(own, params, sizes, shlex.quote(str(folder))),
        _stages(own, stages),
        _ranks(results.tables["ranks"].filter(pl.col("row_id") == row["row_id"])),
        _speed(own) + [f"{name}: {_show(own, name, row[name])}" for name in results.metrics if row[name] is not None],
        _where(own, folder),
        _log_end(folder / own.log, own.status) if own.log and own.status not in (Status.OK, Status.SKIPPED) else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _show(row: Columns, name: str, value: Any) -> str:
    is_predicted = value is not None and row.source == "predicted" and is_timed(name)
    return MARKS["source"][0] * is_predicted + show_value(name, value)


def _outcome(row: Columns, card: str | None) -> list[str]:
    status, stage = row.status, f" in the stage {row.stage}" if row.stage else ""
    words: dict[Status | None, str] = {
        Status.OK: _WENT_WELL[row.stopped_early],
        Status.OOM: f"It ran out of memory{stage}",
        Status.HOST_OOM: f"It ran out of host memory{stage}",
        Status.TIMEOUT: f"It timed out{stage}",
        Status.CRASHED: f"It crashed{stage}",
        Status.ERROR: f"It failed{stage}",
        Status.SKIPPED: "It was skipped",
    }
    asked = f", asking for {show_bytes(row.oom_requested_bytes)} more" if row.oom_requested_bytes else ""
    cap = f", under a cap of {show_bytes(row.cap_bytes)}" if row.cap_bytes else ""
    lines = [f"{status}: {words[status]}{asked}{cap}.", row.error and readable(row.error)]
    if row.outdated:
        lines.insert(0, "Outdated: your code or files have changed since, or a --rerun was interrupted before it.")
    if row.caught_ooms:
        times = "once" if row.caught_ooms == 1 else f"{row.caught_ooms:,} times"
        lines.append(f"It caught an out-of-memory error {times} and went on, so this setting does not fit.")
    if row.source == "predicted":
        lines.append("These figures are predicted, not measured.")
    if row.close:
        lines.append("It is a close call: 2% more or less memory would turn the verdict.")
    if row.emulated and not is_really(card, row.gpu_name, row.gpu_total_bytes):
        lines.append(f"The {card} was emulated: only its capacity applies, not its speed or kernels.")
    if row.peers_emulated:
        lines.append("Only rank 0 ran; the others were emulated.")
    if row.neighbour_oom:
        lines.append(f"Other processes held {show_bytes(row.neighbour_bytes or 0)} of the card, so this is no verdict.")
    lines.append(row.warnings and f"Warning: {row.warnings}")
    return [line for line in lines if line]


def _loading(row: Columns) -> list[str]:
    lines = []
    if row.total_parameters:
        vision = f", {row.vision_parameters:,} for vision" if row.vision_parameters else ""
        trainable = "" if row.trainable_parameters is None else f", {row.trainable_parameters:,} trainable"
        lines.append(f"{row.total_parameters:,} parameters{trainable}{vision}.")
    if row.weights_bytes is not None and row.load_peak_bytes is not None:
        took = f" took {show_seconds(row.load_s)}," if row.load_s is not None else ""
        host = f" (host: {show_bytes(row.load_rss_bytes)})" if row.load_rss_bytes else ""
        peak, left = show_bytes(row.load_peak_bytes), show_bytes(row.weights_bytes)
        lines.append(f"Loading{took} peaked at {peak}{host} and left {left}.")
    return lines


def _memory(row: Columns, sizes: dict[str, int]) -> list[str]:
    if (peak := row.peak_allocated_bytes) is None:
        return []
    entries: list[tuple[str, Any]] = [(f"  {label}", size) for label, size in parts_of_peak(row, sizes).items()]
    entries += [
        ("allocated", peak),
        ("  allocator slack", row.slack_bytes),
        ("reserved", row.peak_reserved_bytes),
    ]
    whole = "whole card's growth" if row.device_scope == "card" else "whole process"
    entries += [("  CUDA context", row.context_bytes), (whole, row.peak_device_bytes)]
    entries = [(label, size) for label, size in entries if size is not None]
    total = entries[-1][1] or 1
    lines = [f"The peak came in the stage {row.peak_stage}:" if row.peak_stage else "At the peak:"]
    for label, size in entries:
        share = f"{size / total:5.0%}  {'#' * round(30 * size / total)}" if label[0] == " " else ""
        lines.append(f"  {label:<24}{show_bytes(size):>11} {share}".rstrip())
    return lines + ([f"Host memory peaked at {show_bytes(row.peak_rss_bytes)}."] if row.peak_rss_bytes else [])


def _stages(row: Columns, stages: pl.DataFrame) -> list[str]:
    names = ("seconds", "peak_allocated_bytes", "allocated_bytes")
    lines = [
        f"  {stage['stage']:<20}" + "".join(f"{_show(row, name, stage[name]):>11}" for name in names)
        for stage in stages.iter_rows(named=True)
    ]
    return [f"{'Stages':<22}{'time':>11}{'peak':>11}{'at its end':>11}", *lines] if lines else []


def _ranks(ranks: pl.DataFrame) -> list[str]:
    names = ("status", "peak_allocated_bytes", "peak_reserved_bytes", "peak_rss_bytes")
    lines = [
        f"  {rank['rank']:<9}" + "".join(f"{show_value(name, rank[name]):>11}" for name in names)
        for rank in ranks.iter_rows(named=True)
    ]
    return (
        [f"{'Ranks':<11}{'status':>11}{'allocated':>11}{'reserved':>11}{'host':>11}", *lines] if len(lines) > 1 else []
    )


def _speed(row: Columns) -> list[str]:
    if row.step_s is None:
        return []
    spread = f", with a spread of {row.step_spread:.1%}" if row.step_spread is not None else ""
    energy = f", and uses {row.step_energy_j:.3g} J" if row.step_energy_j else ""
    doubts = {
        "shared": "the device was shared",
        "peers_emulated": "the other ranks were emulated, so it leaves out communication",
        "unstable": "the steps varied widely",
        "throttled": "the card was throttled",
    }
    lines = [f"A step takes {_show(row, 'step_s', row.step_s)}{spread}{energy}."]
    if row.bound:
        lines.append(f"Its kernels take {_show(row, 'device_s', row.device_s)}. {_BOUNDS[row.bound]}")
        lines.append("Work on the CPU, such as loading data, is not counted.")
    lines += [f"Compiling took {show_seconds(row.compile_s)} more."] if row.compile_s is not None else []
    if (held := row.neighbour_bytes or 0) > NEIGHBOUR_BYTES and not row.shared:
        doubts["neighbour_bytes"] = f"other programs held {show_bytes(held)} of the card"
    return lines + [f"Treat this time with care: {why}." for name, why in doubts.items() if getattr(row, name)]


def _where(row: Columns, folder: Path) -> list[str]:
    versions = ", ".join(
        f"{name.removesuffix('_version')} {getattr(row, name)}" for name in VERSIONS if getattr(row, name)
    )
    lines = [f"Ran on {row.node} at {show_value('', row.started_at)} UTC, with {versions}."] if row.node else []
    lines += [
        f"Saved: {path}" for path in sorted((folder / layout.FILES / str(row.row_id)).rglob("*")) if path.is_file()
    ]
    lines += [f"Log: {folder / row.log}"] if row.log else []
    if row.status in FAILED:
        lines.append(f"To run it here, under a debugger: vramsweep debug {folder} {str(row.trial_id)[:SHORT_ID]} --pdb")
    return lines


def _log_end(path: Path, status: Status | None) -> list[str]:
    text = path.read_text(errors="replace") if path.is_file() else ""
    text = _C_STACK.sub("", _MULTILINE_FRAME.sub(r"\1", text))
    lines = (_PLUMBING.sub("", text) if status == Status.OOM else text).rstrip().splitlines()
    lines = [line for line in lines if not _OUR_FRAME.match(line)][-_LOG_LINES:]
    return ["The log ends:", *(f"  {line[:300]}" for line in lines)] if lines else []
