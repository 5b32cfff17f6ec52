import sys
from pathlib import Path

import click
from click.core import ParameterSource

from .common import format_option


def _share(context: click.Context, option: click.Parameter, text: str) -> float:
    from ..commands.compare import read_share

    try:
        return read_share(text)
    except ValueError as problem:
        raise click.BadParameter(str(problem)) from None


@click.command()
@click.argument("base", metavar="BASE_DIR", type=click.Path(path_type=Path))
@click.argument("new", metavar="NEW_DIR", type=click.Path(path_type=Path))
@click.option(
    "--memory-tolerance", metavar="SHARE", default="2%", callback=_share, help="Allowed growth.  [default: 2%]"
)
@click.option(
    "--time-tolerance",
    metavar="SHARE",
    default="10%",
    callback=_share,
    help="Allowed slowdown. Predicted times are judged only if it is given.  [default: 10%]",
)
@format_option
def compare(base: Path, new: Path, memory_tolerance: float, time_tolerance: float, style: str) -> None:
    """Compare two runs, and exit 1 on a regression.

    Trials are paired by their parameters. A regression is memory up beyond its tolerance, ok turned into anything
    else, or a slowdown beyond both its tolerance and the noise, which repeat=1,2,3 measures. With one predicted folder
    and one measured, it prints the prediction's error.

    \b
    Example:
      vramsweep compare results/main results/branch --time-tolerance 5%
    """
    from ..commands.compare import compare_folders
    from ..present.terminal.comparison import print_comparison

    is_typed = click.get_current_context().get_parameter_source("time_tolerance") != ParameterSource.DEFAULT
    found = compare_folders(base, new, memory_tolerance, time_tolerance if is_typed else None)
    print_comparison(found, style)
    sys.exit(1 if found.failed else 0)
