from pathlib import Path

import click

from .common import format_option


@click.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.argument("sql")
@format_option
def query(folders: tuple[Path, ...], sql: str, style: str) -> None:
    """Run SQL over the results of one or more sweeps.

    The tables are trials, stages, series, ranks, fits and history.

    \b
    Example:
      vramsweep query results/train "select batch_size, step_s from trials"
    """
    from ..commands.reading import read_folders
    from ..present.terminal import output, views
    from ..results.query import query as run_query

    results = read_folders(folders)
    answer = run_query(results.tables, sql)
    output.print_frame(answer, style, units=False)
    if "source" not in sql.lower():
        views.print_predicted(results, answer, stderr=True)
    if "outdated" not in sql.lower():
        views.warn_of_outdated(results)
