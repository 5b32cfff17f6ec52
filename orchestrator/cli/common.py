"""Options that several commands share."""

import itertools
from collections.abc import Callable
from typing import Any

import click

from . import completion


class TakesParameters(click.Command):
    """A command with NAME=VALUE arguments, which people may type as flags."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = [piece for word in args for piece in (word.split("=", 1) if word.startswith("--") else [word])]
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if not error.option_name.startswith("--"):
                raise
            following = words[words.index(error.option_name) + 1 :]
            values = itertools.takewhile(lambda word: not word.startswith("--") and "=" not in word, following)
            spelling = f"{error.option_name[2:].replace('-', '_')}={','.join(values) or 'true'}"
            raise click.UsageError(f"{error.format_message()} A task's parameter is written {spelling}", ctx) from None


def together[F: Callable[..., Any]](*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def flag[F: Callable[..., Any]](name: str, text: str) -> Callable[[F], F]:
    return click.option(name, is_flag=True, default=None, help=text)  # None lets the sweep file decide


format_option = click.option(
    "--format", "style", type=click.Choice(["table", "json", "csv"]), default="table", help="How rows are printed."
)

sweep_arguments: Callable[[Any], Any] = together(
    click.argument("sweep", shell_complete=completion.sweeps),
    click.argument("overrides", nargs=-1, metavar="[NAME=VALUE[,VALUE...]]..."),
    click.option("--out", metavar="DIR", type=click.Path(), help="Where results go.  [default: results/NAME]"),
    click.option("--only", multiple=True, metavar="NAME=VALUE", help="Keep only the points that match."),
    click.option("--timeout", metavar="TIME", help="Stop a trial after this long: 90, 5m, 1h.  [default: 1800]"),
    flag("--rerun", "Reuse no stored row."),
    flag("--keep-going", "Go on although every trial fails the same way."),
    click.option("--dry-run", is_flag=True, help="List the points, and run nothing."),
    format_option,
)

snapshot_option: Callable[[Any], Any] = flag(
    "--snapshot", "Run afresh, and save each trial's memory for PyTorch's memory viewer."
)

hardware_options: Callable[[Any], Any] = together(
    click.option("--device", type=click.Choice(["auto", "cuda", "cpu"]), help="[default: auto]"),
    click.option("--gpus", metavar="N", help="Use only N GPUs.  [default: all visible]"),
    click.option("--per-gpu", metavar="N", help="Run N trials on each device at once; times are marked as shared."),
    click.option("--address", metavar="ADDRESS", help="Attach to a running Ray cluster: auto or host:port."),
    flag("--wait", "Wait for an autoscaler when no node fits a request."),
    click.option("--host-memory", metavar="SIZE", help="Stop a trial that holds more host memory than this."),
    snapshot_option,
)
