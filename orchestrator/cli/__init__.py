"""The command line: a module a command. Each imports the slow libraries inside its function, so --help is instant."""

import contextlib
import importlib
import io
import os
import signal
import sys
from typing import Any, NoReturn

import click

from .. import __version__
from ..errors import InputError, RunError, refuse_windows
from ..present.control_characters import printable

_COMMANDS = (
    "run",
    "fit",
    "plan",
    "predict",
    "show",
    "query",
    "report",
    "compare",
    "debug",
    "tasks",
    "studies",
    "schema",
    "cluster",
    "doctor",
    "calibrate",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def invoke(self, ctx: click.Context) -> Any:
        """The one place where errors become exit codes."""
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding == "ascii":
            sys.stdout.reconfigure(encoding="utf-8")  # a bare C locale must not cost a finished sweep its output
        try:
            refuse_windows()
            return super().invoke(ctx)
        except InputError as error:
            _end(f"error: {error}", 2)
        except RunError as error:
            _end(f"error: {error}", 1)
        except KeyboardInterrupt:
            _end("Interrupted. Finished trials are kept: run the same command to go on.", 130)
        except BrokenPipeError:  # `vramsweep show ... | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(128 + signal.SIGPIPE)


def _end(message: str, code: int) -> NoReturn:
    with contextlib.suppress(OSError):  # the terminal may have hung up
        click.echo(printable(message), err=True)
    sys.exit(code)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="vramsweep")
def main() -> None:
    """Does it fit, what fills the memory, and how fast does it run? For a whole grid of settings at once.

    \b
    Example:
      vramsweep run prefill model=smollm2-135m batch_size=1,4 seq_len=128,512
    """


for _name in _COMMANDS:
    main.add_command(getattr(importlib.import_module(f".{_name}", __name__), _name))
