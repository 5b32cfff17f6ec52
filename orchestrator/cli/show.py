from functools import partial
from pathlib import Path

import click

from . import completion
from .common import format_option

_naming = partial(click.option, multiple=True, shell_complete=completion.columns)


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.argument("trial", metavar="[TRIAL_ID]", required=False, shell_complete=completion.trials)
@_naming("--where", metavar="CONDITION", help="Keep the rows with NAME=a,b; or with !=, <, <=, >, >=. May be repeated.")
@_naming("--sort", metavar="NAME,...", help="Order the rows; -NAME puts the largest first.")
@_naming("--columns", metavar="NAME,...", help="Print only these columns.")
@click.option("--try-changes", is_flag=True, help="Predict the trial with each change that its summary names.")
@format_option
def show(
    folder: Path,
    trial: str | None,
    where: tuple[str, ...],
    sort: tuple[str, ...],
    columns: tuple[str, ...],
    try_changes: bool,
    style: str,
) -> None:
    """Print a sweep's trials, or a summary of one.

    It works while the sweep runs, and after it was killed. The start of an id is enough.

    \b
    Example:
      vramsweep show results/train --where 'reserved<14GiB' --sort -tokens_per_s
    """
    import dataclasses

    from ..analysis import gates, selection
    from ..commands.reading import read_folders
    from ..present import trial_summary
    from ..present.terminal import answers, output, views
    from ..results.folder import table_named_by

    if try_changes and (trial is None or columns or style != "table"):
        raise click.UsageError(
            "--try-changes goes with one trial's summary: give TRIAL_ID, and no --columns or --format"
        )
    results = read_folders([folder])
    if (table := table_named_by(folder)) not in (None, "trials"):
        output.say(f"These are the folder's trials. For that table: vramsweep query {folder} 'select * from {table}'")
    folder = folder.parent if folder.is_file() else folder
    everything = results.trials
    rows = everything if trial is None else selection.find_rows(everything, trial, folder)
    picked, order = selection.pick(rows, columns), selection.sort_keys(rows, sort)
    conditions = [selection.where(rows, condition) for condition in where]
    rows = selection.sort(rows.filter(*(meets for _, meets in conditions)) if where else rows, order)
    chosen = dataclasses.replace(results, tables=results.tables | {"trials": rows})
    if style != "table":
        output.print_frame(rows.select(picked) if picked else rows, style)
        views.print_stopped(results, rows, style)
        views.warn_of_outdated(chosen, ["trials"])
    elif where and rows.is_empty():
        output.say(f"None of the {len(everything):,} trials matches.")
    elif trial is not None and not picked:
        told = "\n\n\n".join(trial_summary.summarize(results, row, folder) for row in rows.iter_rows(named=True))
        output.console().print(output.printable(told))
        if try_changes:
            from ..commands.try_changes import try_changes as predict_changes

            predict_changes(folder, results, rows.row(-1, named=True))
    else:
        asked = [*order, *(name for name, _ in conditions)]
        hides_outdated = results.own("outdated") not in (*asked, *picked)
        views.print_trials(chosen.without_outdated() if hides_outdated else chosen, style, folder, picked, asked)
        if hides_outdated:
            views.print_left_out(chosen, folder)
        if not (where or sort or columns):
            results = results.without_outdated()
            if len(results.tables["fits"]):
                views.print_fits(results, style)
            answers.print_answers(results, plans=True)
            views.print_summary(results)
            views.print_gates(gates.recorded(results.manifest))
