"""Values and columns as people read them."""

import json
import math
import shlex
from collections.abc import Callable
from datetime import datetime
from typing import Any

import polars as pl

from ..protocol.task import COMMON
from ..results.tables import Results
from ..units import is_timed as is_timed
from ..units import show_bytes, show_seconds, unit_of

SHORT_ID = 8
# For these, having no value is a setting of its own: rows with and without a card must be told apart.
_NULL_IS_A_VALUE = ("card", "memory_limit", "repeat")
HEADERS = {
    "peak_allocated_bytes": "allocated",
    "peak_reserved_bytes": "reserved",
    "weights_bytes": "loaded",
    "kv_stored_bytes": "kv stored",
    "needed_bytes": "needs",
    "step_s": "step",
    "tokens_per_s": "tokens/s",
    "images_per_s": "images/s",
    "clips_per_s": "clips/s",
    "trial_id": "trial",
    "gpu_name": "gpu",
}
OUTDATED = "Your code or files have changed since, or a --rerun was interrupted; run them again."
SPEEDS = ("tokens_per_s", "images_per_s", "clips_per_s")
# Marks on a time or a status: the column that sets each, and what it means.
MARKS = {
    "source": ("≈", "the time is predicted, not measured"),
    "shared": ("~", "the device was shared, so the time is not the trial's alone"),
    "peers_emulated": ("<", "the other ranks were emulated, so the time leaves out communication"),
    "unstable": ("?", "the steps' times varied by more than 10%"),
    "throttled": ("!", "the card was throttled"),
    "neighbour_oom": ("*", "other processes held memory on the card, so this is no verdict"),
    "close": ("+", "a close call: 2% more or less memory would turn this prediction"),
    "caught_ooms": ("^", "the task ran out of memory, caught the error and went on, so this setting does not fit"),
}


def show_value(name: str, value: Any) -> str:
    """The unit comes from the column's name."""
    if value is None:
        return "-"
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, datetime):
        return value.strftime("%Y-%m-%d %H:%M:%S")
    if not isinstance(value, int | float) or not math.isfinite(value):
        return str(value)
    if unit := unit_of(name):
        return show_bytes(value) if unit == "bytes" else show_seconds(value)
    if isinstance(value, int):
        return f"{value:,}" if name.endswith("_parameters") else str(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def is_flagged(flag: str, value: Any) -> bool:
    """Whether this value, in a column of MARKS, sets that column's mark."""
    return value == "predicted" if flag == "source" else bool(value)


def marks_on(name: str, value_of: Callable[[str], Any]) -> str:
    """The marks that one row puts on its value in the column `name`. `value_of` reads the row's other columns."""
    flags: tuple[str, ...] = ("source", "shared", "peers_emulated") if is_timed(name) and name != "wall_s" else ()
    flags += ("unstable", "throttled") if name == "step_s" else ()
    flags = ("neighbour_oom", "close", "caught_ooms") if name == "status" else flags
    return "".join(MARKS[flag][0] for flag in flags if is_flagged(flag, value_of(flag)))


def not_seen(stopped: pl.DataFrame) -> str:
    """What the figures of these trials, which were stopped early, leave out, and how to see it."""

    def all_have(name: str, text: str) -> bool:
        return name in stopped.columns and stopped[name].cast(pl.String, strict=False).eq_missing(text).all()

    unseen = "such as longer examples and evaluation, was not seen and may need more memory."
    if not all_have("until", "steps"):  # it is no script, or its `args` have taken the name
        return f"Later work, {unseen} Raise steps to see more."
    if all_have("worst_case", "true"):
        return f"Later work beyond what worst_case tried, {unseen} until=end runs the whole script."
    return f"Later work, {unseen} until=end runs the whole script; worst_case=true tries both in a Trainer."


def stopped_note(trials: pl.DataFrame, column: str) -> str | None:
    """What to say beside answers that rest on these trials, if any was stopped early. `column` says which were."""
    if (stopped := trials.filter(pl.col(column))).is_empty():
        return None
    some = "" if len(stopped) == len(trials) else f" in {len(stopped):,} of these {len(trials):,} trials"
    return f"The script was stopped early{some}, after its first updates. {not_seen(stopped)}"


def varying(frame: pl.DataFrame, names: list[str]) -> list[str]:
    """The columns that tell the rows apart.

    One that is only null or not according to another, as lora_rank is with method, adds nothing and is left out.
    """
    differing = [name for name in names if name in frame.columns and frame[name].n_unique() > 1]
    if "card" in differing and "gpu_name" in differing and _names_cards(frame):
        differing.remove("gpu_name")
    chosen = [name for name in differing if frame[name].drop_nulls().n_unique() > 1 or name in _NULL_IS_A_VALUE]

    def groups(columns: list[str]) -> int:
        return frame.select(columns).n_unique() if columns else 1

    for name in differing:
        if name not in chosen and groups([*chosen, name]) > groups(chosen):
            chosen.append(name)
    return [name for name in names if name in chosen]


def _names_cards(frame: pl.DataFrame) -> bool:
    """A prediction's `gpu_name` only repeats its `card`."""
    return frame["gpu_name"].cast(pl.String).eq_missing(frame["card"].cast(pl.String)).all()


def constants(frame: pl.DataFrame, names: list[str], keys: list[str]) -> dict[str, Any]:
    """What every row shares, without the settings that are off."""
    found = {n: frame[n].drop_nulls().head(1).to_list() for n in names if n in frame.columns and n not in keys}
    return {name: values[0] for name, values in found.items() if values and not _is_off(name, values[0])}


def _is_off(name: str, value: Any) -> bool:
    return value is False or value == "none" or (name in COMMON and value == COMMON[name].default)


def sought(results: Results) -> str:
    return " or ".join(name.lstrip("_") for name in results.answer_columns)


def settings(values: dict[str, Any]) -> str:
    return " ".join(f"{name}={as_word(name, value)}" for name, value in values.items())


def as_word(name: str, value: Any) -> str:
    """A value as it is typed on a command line: a size is joined to its unit, and text with spaces is quoted."""
    shown = show_value(name, value)
    if isinstance(value, int | float):
        return shown.replace(" ", "")
    if isinstance(value, list | dict):
        shown = json.dumps(value, ensure_ascii=False, default=str, separators=(",", ":"))
    return shlex.quote(shown) if " " in shown else shown
