"""Shows a sweep as it runs: a line a trial, and on a terminal a bar beneath them."""

import sys
import time
from collections import Counter
from functools import partial
from types import TracebackType

from rich import progress
from rich.text import Text

from ...analysis.display import SHORT_ID, marks_on, settings, show_value
from ...errors import in_short
from ...protocol.results import TrialResult
from ...protocol.status import SETTLED, Status
from ...schedule.scheduler import Listener
from ...sweep.load import Sweep
from ...sweep.points import Point
from . import output

_EVERY_LINE_UP_TO = 200  # in a longer sweep, successes are summed up now and then
_SUMMARY_SECONDS = 10


class Progress(Listener):
    def __init__(self, sweep: Sweep) -> None:
        self._console = output.console(stderr=True)
        columns = (
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}"),
        )
        self._bar = progress.Progress(
            *columns, console=self._console, transient=True, redirect_stdout=False, refresh_per_second=2
        )
        self._animated = sys.stderr.isatty()  # a notebook or a CI log may ask for colour, and cannot redraw
        self._task = self._bar.add_task("starting")
        self._warned: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._total, self._searching = 0, bool(sweep.goals)
        self._summed_up_at = time.monotonic()
        points = sweep.all_points
        names = dict.fromkeys(name for point in points for name in point.given)
        differing = [name for name in names if any(p.value(name) != points[0].value(name) for p in points)]
        self._names = list(dict.fromkeys([*differing, *(goal.name for goal in sweep.goals)]))
        self._several_tasks = len({point.task for point in points}) > 1

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._animated:
            self._bar.stop()

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._console.print(output.printable(f"warning: {text}"), style="yellow")

    def begin(self, to_run: int, reused: int, searches: int) -> None:
        self._total = to_run
        counts = ((to_run, "trials to run"), (searches, "searches"), (reused, "stored trials reused"))
        self._console.print(", ".join(f"{words}: {count:,}" for count, words in counts if count).capitalize())
        self._bar.update(self._task, total=to_run + searches)
        if self._animated and to_run + searches:
            self._bar.start()

    def finished(self, point: Point, result: TrialResult) -> None:
        status, task = result.status, point.task.ref.name
        self._counts[status] += 1
        done, tally = self._counts.total(), ", ".join(f"{n} {name}" for name, n in self._counts.items())
        self._bar.update(self._task, advance=0 if self._searching else 1, description=tally)
        position = f"[{done}]" if self._searching else f"[{done}/{self._total}]"
        if self._total > _EVERY_LINE_UP_TO and status in SETTLED:
            if not self._animated and time.monotonic() - self._summed_up_at > _SUMMARY_SECONDS:
                self._summed_up_at = time.monotonic()
                self._console.print(position, tally)
            return
        values = {name: value for name in self._names if (value := point.value(name)) is not None}
        label = settings(({"task": task} if self._several_tasks else {}) | values) or task
        line = output.printable(f" {label}: {_detail(point, result)}")
        self._console.print(Text.assemble(f"{position} ", (status.value, output.status_style(status)), line))

    def answered(self) -> None:
        self._bar.update(self._task, advance=1)


def _detail(point: Point, result: TrialResult) -> str:
    columns = result.columns
    if result.status == Status.OK:
        figures = {"peak_allocated_bytes": columns.peak_allocated_bytes, "step_s": columns.step_s}
        flag = partial(getattr, columns)
        words = [marks_on(n, flag) + show_value(n, value) for n, value in figures.items() if value is not None]
        return ", ".join([*words, "after catching an OOM"] if columns.caught_ooms else words)
    reason = "" if result.status == Status.OOM else f"{in_short(columns.error or '-', 200)} "
    stage = f"in {columns.stage} " if columns.stage else ""
    return f"{reason}{stage}(trial {point.trial_id[:SHORT_ID]})"
