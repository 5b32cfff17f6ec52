from pathlib import Path

import click


@click.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    "file",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="An .html or .md file.  [default: report.html in the first DIR]",
)
@click.option("--charts", "kind", type=click.Choice(["png", "svg"]), help="Also save each chart, in a folder by FILE.")
def report(folders: tuple[Path, ...], file: Path | None, kind: str | None) -> None:
    """Write a report that works offline, as one HTML file.

    It opens with what fits, the largest and the fastest setting, and what failed. Charts and every trial follow.

    \b
    Example:
      vramsweep report results/train -o train.html
    """
    from ..commands.report import write_report

    for path in write_report(folders, file, kind):
        click.echo(path)
