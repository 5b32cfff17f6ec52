"""What the commands that run a sweep have in common."""

import functools
import signal
import sys
from pathlib import Path
from typing import Any

from ..commands.head_start import HeadStart
from ..errors import InputError, RunError
from ..sweep.load import load_sweep
from ..sweep.overrides import read_overrides
from ..sweep.spec import Search


def sweep_command(
    sweep: str,
    overrides: tuple[str, ...],
    only: tuple[str, ...],
    dry_run: bool,
    style: str,
    search: Search | None = None,
    answers: bool = False,
    predict: bool = False,
    **options: Any,
) -> None:
    """With `answers` the searches' answers are the result, and otherwise the trials are."""
    axes, kept = read_overrides(overrides), read_overrides(only, "--only")
    load = functools.partial(load_sweep, sweep, axes, options, kept, search)
    with HeadStart(predict) as head_start:
        loaded = load() if dry_run else load(read=head_start.read_tasks)
        if answers and not loaded.goals:
            raise InputError(
                "name the parameter to search with --largest NAME or --smallest NAME, or in the sweep file"
            )
        zygote = None if dry_run else head_start.zygote_for(loaded)
        # Only now, so that neither a slip in the input nor the zygote waits for polars.
        from ..commands.run_sweep import executor_for, run_sweep
        from ..present.terminal import output, views
        from ..present.terminal.answers import print_answers_of_run

        if dry_run:
            views.print_points(loaded, style)
            return
        handle_interrupts()
        run = run_sweep(loaded, executor_for(predict, zygote))
    results, folder = run.results, loaded.options.out
    folder = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    output.say("")
    if not answers:
        views.print_trials(results, style, folder)
    if answers or (loaded.goals and style == "table"):
        views.print_fits(results, style, run.folder)
    if style == "table" and not run.stopped:
        print_answers_of_run(results, run.folder)
    reused = f" ({run.reused:,} reused)" if run.reused else ""
    output.say(f"{views.tally(results.trials['status'].to_list())}{reused}. Results are in {folder}")
    if run.stopped:
        raise RunError(
            f"stopped early, with {run.unfinished:,} points left: {run.stopped}. --keep-going runs them anyway"
        )
    try:
        if style == "table":
            views.print_summary(results)
    except InputError as error:  # exit 2 would say that nothing ran
        raise RunError(str(error)) from None
    finally:
        views.print_gates(run.gates, stderr=style != "table")
    sys.exit(0 if run.succeeded else 1)


def handle_interrupts() -> None:
    signal.signal(signal.SIGINT, _interrupt_once)
    signal.signal(signal.SIGTERM, _interrupt_once)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, the sweep outlives its terminal
        signal.signal(signal.SIGHUP, _interrupt_once)


def _interrupt_once(*_: Any) -> None:
    """A second Ctrl-C must not cut the cleaning up short."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
