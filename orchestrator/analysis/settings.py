"""A task's trials as settings to choose between: repeats merged, in order, and with what tells them apart."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from ..protocol.cards import is_really
from ..protocol.columns import OWN, Columns
from ..protocol.status import Status
from ..protocol.task import COMMON, WORLD_SIZE
from ..results import layout
from ..results.combine import combine
from ..results.tables import Results
from ..units import show_bytes
from . import display, roles
from .display import SPEEDS, show_value

FOLDER, PROBE = "_folder", "_probe"  # columns that `labelled` adds; no task can have these names
HARDWARE = ("device", "gpu_name")
PEAK = "peak_allocated_bytes"
_LEADING_SIZES = ("batch_size", "seq_len", "new_tokens")
# Merged repeats take the status that comes first here.
_WORST_FIRST = (Status.ERROR, Status.CRASHED, Status.TIMEOUT, Status.HOST_OOM, Status.OOM, Status.OK, Status.SKIPPED)


@dataclass(eq=False)
class Setting:
    """One row of `trials`, or the repeats of one point merged."""

    values: dict[str, Any]  # by the columns' names in the table
    own: Columns
    repeats: int = 1
    answer_rows: tuple[str, ...] = ()  # the ids of those of its rows that a search gave as its answer
    measured_as: "Setting | None" = None  # for a prediction, the measurement of the same job on the same card
    overruled_by: "Setting | None" = None  # and one that shows its verdict to be wrong

    @property
    def predicted(self) -> bool:
        return self.own.source == "predicted"

    @property
    def emulated(self) -> bool:
        """Another device stood in for its card. The column of that name says only that `card` was set."""
        own = self.own
        return bool(own.emulated) and not is_really(self.values.get("card"), own.gpu_name, own.gpu_total_bytes)

    @property
    def probe(self) -> bool:
        """Only a search or a plan asked for it."""
        return bool(self.values.get(PROBE))

    @property
    def pruned(self) -> bool:
        """It never ran, because a smaller one had run out of memory."""
        return self.own.status == Status.SKIPPED and (self.own.error or "").startswith("pruned: ")

    @property
    def ok(self) -> bool:
        return self.own.status == Status.OK

    @property
    def fits(self) -> bool:
        return self.own.fits

    @property
    def too_large(self) -> bool:
        """False for a failure that says nothing of its size."""
        ran_out = self.own.status == Status.OOM and not self.own.neighbour_oom
        return ran_out or self.pruned or (self.ok and not self.fits)

    @property
    def capped(self) -> bool:
        """The limit is on the allocator, so the CUDA context is outside it."""
        return bool(self.own.cap_bytes) and self.own.cap_bytes == self.limit

    @property
    def limit(self) -> int | None:
        return min(filter(None, (self.own.cap_bytes, self.own.gpu_total_bytes)), default=None)

    @property
    def marks(self) -> list[str]:
        own = self.own
        flags = {"predicted": self.predicted, "emulated": self.emulated, "shared": own.shared}
        flags |= {"emulated peers": own.peers_emulated, "close": own.close, "stopped early": own.stopped_early}
        return [mark for mark, is_set in flags.items() if is_set]

    def key(self, names: Iterable[str]) -> str:
        """Equal for settings that agree on these columns."""
        return repr([self.values[name] for name in names])

    def size(self, sizes: Iterable[str]) -> tuple[float, ...]:
        return tuple(self.values[name] or 0 for name in sizes)

    def is_at_least(self, other: "Setting", sizes: Iterable[str]) -> bool:
        return all((self.values[name] or 0) >= (other.values[name] or 0) for name in sizes)

    def has_limit_of(self, other: "Setting") -> bool:
        """Whether both asked for the same `memory_limit`, or for none."""
        return self.values.get("memory_limit") == other.values.get("memory_limit")

    def figure(self, name: str) -> float | None:
        value = self.values.get(name)
        return value if self.ok and type(value) in (int, float) and math.isfinite(value) else None  # type: ignore[arg-type]

    def show(self, name: str) -> str:
        value = self.values.get(name)
        marks = "" if value is None else display.marks_on(name, lambda flag: getattr(self.own, flag))
        return show_value(name, value) + marks if name == "status" else marks + show_value(name, value)

    def label(self, names: Iterable[str]) -> str:
        words = []
        for name in names:
            if (value := self.values[name]) is None:
                continue
            if name in (FOLDER, *HARDWARE, "source"):
                words.append(str(value))
            else:
                words.append(f"{name.lstrip('_')}={show_value(name, value)}")
        return ", ".join(words)


@dataclass
class Family:
    """The settings of one task, or those among them of one model, card and source."""

    task: str
    settings: list[Setting]
    keys: list[str]  # the columns that tell them apart
    sizes: list[str]  # those of the keys for which a larger value needs more memory
    axes: list[str]  # those to draw against: the sizes, or else any of the task's own whole numbers
    scope_keys: list[str]  # those that name a model, a card or a source
    varying: list[str]  # the keys, and the parameters that follow from them
    metrics: list[str]
    constants: dict[str, Any]
    name: str = ""  # its model, card and source, as far as the task has others

    @property
    def variant_keys(self) -> list[str]:
        return [name for name in self.keys if name not in (*self.sizes, *HARDWARE)]

    @cached_property
    def speed(self) -> str | None:
        """A rate if the task has one, and otherwise the step's time."""
        rates = [name for name in (*SPEEDS, *self.metrics) if name.endswith("_per_s")]
        return next((n for n in (*rates, "step_s") if any(p.figure(n) is not None for p in self.settings)), None)

    def rankable(self, settings: Iterable[Setting]) -> list[Setting]:
        """Those whose speeds may be ranked: shared times, or those with emulated peers, only if all are."""
        speed = self.speed
        found = [s for s in settings if speed and s.fits and not s.overruled_by and s.figure(speed) is not None]
        found = [setting for setting in found if not setting.own.peers_emulated] or found
        return [setting for setting in found if not setting.own.shared] or found

    @cached_property
    def room(self) -> str:
        """The card or the cap that the settings had to fit in, in words. Empty if they had different ones."""
        judged = (setting for setting in self.settings if setting.own.status in (Status.OK, Status.OOM))
        kinds = {(s.own.cap_bytes, s.own.gpu_total_bytes, s.own.gpu_name, s.values.get("card")): s for s in judged}
        rooms = set(map(_room, kinds.values()))
        return rooms.pop() if len(rooms) == 1 else ""


def _room(setting: Setting) -> str:
    if not setting.limit:
        return ""
    name = setting.values.get("card") if setting.capped else setting.own.gpu_name
    if setting.capped and (not name or setting.values.get("memory_limit") == setting.limit):
        return f"a cap of {show_bytes(setting.limit)}"
    return f"{name} ({show_bytes(setting.limit)}{' for tensors' if setting.capped else ''})"


def settings_of(frame: pl.DataFrame) -> list[Setting]:
    """The frame may have only some of our columns. Most of the others are empty, and are not read."""
    columns = {name: frame.get_column(f"_{name}", default=frame.get_column(name, default=None)) for name in OWN}
    ours = pl.DataFrame({name: c for name, c in columns.items() if c is not None and c.null_count() < len(c)})
    return [
        Setting(row, Columns.of(own | {"status": Status(own["status"])}))
        for row, own in zip(frame.iter_rows(named=True), ours.iter_rows(named=True), strict=True)
    ]


def labelled(folders: dict[str, Results]) -> Results:
    """The folders as one, in which each row says its folder's name, and each trial whether it is a probe."""
    several = []
    lasting: dict[str, Any] = {}
    for name, results in folders.items():
        tables = {table: frame.with_columns(pl.lit(name).alias(FOLDER)) for table, frame in results.tables.items()}
        tables["trials"] = tables["trials"].with_columns(roles.are_probes(results).alias(PROBE))
        several.append(dataclasses.replace(results, tables=tables))
        lasting = layout.with_lasting(results.manifest, lasting)
    return dataclasses.replace(combine(several), manifest=lasting)


def keys_of(results: Results, frame: pl.DataFrame, params: Sequence[str]) -> list[str]:
    measured = frame.filter(pl.col("source") == "measured")  # a prediction's hardware is its `card`
    hardware = [name for name in HARDWARE if measured[name].drop_nulls().n_unique() > 1]
    keys = display.varying(frame, ["source", *hardware, *params])
    setting = list(dict.fromkeys(["task", *keys]))
    if frame.select(*setting, FOLDER).n_unique() > frame.select(setting).n_unique():
        keys.insert(0, FOLDER)
    return keys


def families(results: Results) -> list[Family]:
    results = results if FOLDER in results.trials.columns else labelled({"": results})
    return [_family(results, str(task), rows) for (task,), rows in results.trials.group_by("task", maintain_order=True)]


def _family(results: Results, task: str, frame: pl.DataFrame) -> Family:
    params = [name for name in results.params if name != "repeat"]
    keys = keys_of(results, frame, params)
    metrics = [name for name in results.metrics if frame[name].is_not_null().any()]
    numbers = [n for n in keys if n in params and n not in (*COMMON, WORLD_SIZE) and frame.schema[n].is_numeric()]
    numbers = [*(name for name in _LEADING_SIZES if name in numbers), *(n for n in numbers if n not in _LEADING_SIZES)]
    whole = [name for name in numbers if frame.schema[name].is_integer()]
    sizes = roles.sizes_among(frame.select(numbers), results, task)
    sizes = sizes or [name for name in whole if _grows_with(frame, name, keys)]
    axes = [name for name in sizes if name in whole] or whole
    keys = [*(name for name in keys if name not in axes), *axes]
    groups: dict[str, list[Setting]] = {}
    at_answers = set(results.tables["fits"]["row_id"])
    for setting in settings_of(in_order(frame, keys)):
        setting.answer_rows = (str(setting.own.row_id),) if setting.own.row_id in at_answers else ()
        groups.setdefault(setting.key(keys), []).append(setting)
    scope = (*roles.models_among(keys, results, task), "card", "memory_limit", *HARDWARE, "source")
    return Family(
        task,
        [_merge(repeats, metrics) for repeats in groups.values()],
        keys,
        sizes,
        axes,
        [name for name in scope if name in keys],
        [name for name in params if frame[name].n_unique() > 1],
        metrics,
        display.constants(frame, params, keys),
    )


def _grows_with(frame: pl.DataFrame, name: str, keys: list[str]) -> bool:
    """For a number that nothing declares a size: whether, all else being equal, each larger value needed more."""
    ran_out = pl.when(pl.col("status") == Status.OOM.value).then(math.inf)
    needs = frame.group_by(keys).agg(_need=pl.coalesce(PEAK, ran_out).max()).drop_nulls([name, "_need"]).sort(name)
    lines = needs.group_by(pl.lit(0).alias("_all"), *(key for key in keys if key != name)).agg("_need")["_need"]
    steps = [pair for line in lines.to_list() for pair in itertools.pairwise(line)]
    return bool(steps) and all(low < high or high == math.inf for low, high in steps)


def best_trades(settings: list[Setting], speed: str) -> list[Setting]:
    """The settings that no other beats on both memory and speed, the leanest first."""
    sign, best, found = -1 if speed == "step_s" else 1, -math.inf, []
    for setting in sorted(settings, key=lambda setting: (setting.values[PEAK], -sign * setting.values[speed])):
        if sign * setting.values[speed] > best:
            best = sign * setting.values[speed]
            found.append(setting)
    return found


def in_order(frame: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """Numbers ascend, and words keep the order in which they first came."""
    position = pl.int_range(pl.len())
    ranks = [
        frame[name]
        if frame.schema[name].is_numeric() or frame.schema[name] == pl.Boolean
        else frame.select(name, _at=position).select(pl.col("_at").min().over(name)).to_series()
        for name in keys
    ]
    return frame.sort(ranks, maintain_order=True) if keys else frame


def _merge(repeats: list[Setting], metrics: list[str]) -> Setting:
    """The worst status and the highest peak, with the median time. Shared times count only if all are shared."""
    if len(repeats) == 1:
        return repeats[0]
    first = min(
        repeats,
        key=lambda each: (_WORST_FIRST.index(each.own.status), each.fits, -(each.own.peak_allocated_bytes or 0)),
    )
    values, own = dict(first.values), dataclasses.replace(first.own)
    fitted = [setting for setting in repeats if setting.ok]
    timed = [setting for setting in fitted if not setting.own.shared] or fitted
    if first.ok:
        for name in ("step_s", *filter(display.is_timed, metrics)):
            figures = [figure for setting in timed if (figure := setting.figure(name)) is not None]
            values[name] = statistics.median(figures) if figures else None
        own.shared = any(setting.own.shared for setting in timed)
        own.unstable = any(setting.own.unstable for setting in timed)
        own.throttled = any(setting.own.throttled for setting in timed)
    values[PROBE] = all(setting.probe for setting in repeats)
    return Setting(values, own, len(repeats), tuple(row for each in repeats for row in each.answer_rows))
