from pathlib import Path

import click

from . import completion
from .common import format_option


@click.command()
@click.argument("name", required=False, shell_complete=completion.tasks)
@format_option
def tasks(name: str | None, style: str) -> None:
    """List the tasks, or one task's parameters.

    NAME may also be file.py:function.

    \b
    Example:
      vramsweep tasks train
    """
    import textwrap

    import polars as pl

    from ..analysis.display import show_value
    from ..present.terminal import output
    from ..protocol.task import OPTIONAL
    from ..signatures.reader import read_tasks
    from ..sweep import locate

    out = output.console()
    if name is None:
        found = read_tasks(locate.named_tasks().values()).values()
        rows = [{"task": task.ref.name, "summary": task.doc.partition("\n")[0]} for task in found]
        if style != "table":
            return output.print_frame(pl.DataFrame(rows), style)
        output.print_definitions({row["task"]: row["summary"] for row in rows})
        out.print(
            textwrap.fill(f"Presets for model: {', '.join(locate.presets())}", out.width, break_on_hyphens=False),
            new_line_start=True,
        )
        return None
    (task,) = read_tasks([locate.find_task(name, Path.cwd(), "tasks", alone=True)]).values()
    params = list(task.params.values())
    params += [
        param for name, param in OPTIONAL.items() if name not in task.params and (task.sources or not task.takes_any)
    ]
    if style != "table":
        described = [
            {"name": p.name, "type": str(p.type), "default": p.default, "required": p.required} for p in params
        ]
        return output.print_data(["name", "type", "default", "required"], described, style)
    for paragraph in task.doc.split("\n\n"):
        out.print(" ".join(paragraph.split()) + "\n", soft_wrap=False)
    defaults = {p.name: "required" if p.required else f"default {show_value(p.name, p.default)}" for p in params}
    return output.print_definitions(
        {p.name: f"{p.type} ({defaults[p.name].replace('default -', 'optional')})" for p in params}
    )
