import sys

import click

from .common import format_option


@click.command()
@click.option("--address", metavar="ADDRESS", help="Examine each node of a Ray cluster: auto or host:port.")
@format_option
def doctor(address: str | None, style: str) -> None:
    """Say what this machine offers, and what is wrong with it.

    Exits with 1 if there is a problem.

    \b
    Example:
      vramsweep doctor
    """
    from ..commands.doctor import doctor as examine
    from ..machine.diagnostics import Check
    from ..present.terminal import output

    checks = examine(address)
    if style == "table":
        for node in dict.fromkeys(check.node for check in checks):
            output.console().print(node, style="bold")
            for check in (check for check in checks if check.node == node):
                output.print_definitions({f"  {check.status:<9}{check.check:<12}": check.detail})
    else:
        output.print_data(list(Check._fields), (check._asdict() for check in checks), style)
    sys.exit(1 if any(check.status == "problem" for check in checks) else 0)
