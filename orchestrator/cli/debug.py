from pathlib import Path
from typing import Literal

import click

from . import completion


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.argument("trial", metavar="TRIAL_ID", shell_complete=completion.trials)
@click.option("--pdb", "post_mortem", is_flag=True, help="Open the debugger where an exception is raised.")
@click.option("--device", type=click.Choice(["cuda", "cpu"]), help="Where a measured row runs.  [default: as it ran]")
def debug(folder: Path, trial: str, post_mortem: bool, device: Literal["cuda", "cpu"] | None) -> None:
    """Run a stored trial again, in the foreground.

    There is no Ray, no fork and no timeout, and the terminal is the trial's, so breakpoint() works. Nothing is stored.
    A predicted row is predicted again.

    \b
    Example:
      vramsweep debug results/train 3fa85f64 --pdb
    """
    from ..commands.debug import debug as debug_trial

    debug_trial(folder, trial, device, post_mortem)
