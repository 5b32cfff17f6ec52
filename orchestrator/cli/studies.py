import click

from ..errors import InputError, suggest
from . import completion
from .common import format_option


@click.command()
@click.argument("name", required=False, shell_complete=completion.studies)
@format_option
def studies(name: str | None, style: str) -> None:
    """List the built-in studies, or print one's sweep file.

    \b
    Example:
      vramsweep studies long-context > mine.yaml
    """
    from ..present.terminal import output
    from ..sweep import document, locate

    known = locate.studies()
    if name is not None:
        if name not in known:
            raise InputError(f"there is no study '{name}'; {suggest(name, known)}")
        click.echo(known[name].read_text(), nl=False)
        return
    described = {study: " ".join(document.read(path).get("description", "").split()) for study, path in known.items()}
    if style == "table":
        output.print_definitions(described)
    else:
        rows = [{"study": study, "description": text} for study, text in described.items()]
        output.print_data(["study", "description"], rows, style)
