"""Shell completion for what Click cannot know. It runs at each Tab, so it imports nothing slow and never fails."""

from pathlib import Path

import click
from click.shell_completion import CompletionItem


def sweeps(context: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
    """Built-in tasks and studies, and the files here. A shell cannot add names to its own completion of paths."""
    from ..sweep import locate

    names = [name for name in (*locate.named_tasks(), *locate.studies()) if name.startswith(typed)]
    if not names:
        return [CompletionItem(typed, type="file")]
    files = [path.name for path in Path.cwd().iterdir() if path.name.startswith(typed) and path.name[0] != "."]
    return [CompletionItem(name) for name in sorted({*names, *files})]


def tasks(context: click.Context, param: click.Parameter, typed: str) -> list[CompletionItem]:
    from ..sweep import locate

    names = [CompletionItem(name) for name in locate.named_tasks() if name.startswith(typed)]
    return names or [CompletionItem(typed, type="file")]


def studies(context: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from ..sweep import locate

    return [name for name in locate.studies() if name.startswith(typed)]


def columns(context: click.Context, param: click.Parameter, typed: str) -> list[str]:
    """The last name of a list such as `status,-step_s`."""
    start = typed.rfind(",") + 1
    start += typed[start:].startswith("-")
    return [typed[:start] + name for name in _read(context, None) if name.startswith(typed[start:])]


def trials(context: click.Context, param: click.Parameter, typed: str) -> list[str]:
    return [trial for trial in dict.fromkeys(_read(context, "trial_id")) if trial.startswith(typed)]


def _read(context: click.Context, column: str | None) -> list[str]:
    """One column of the trials in the folder that was typed, or else the columns' names."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    # While an option lacks its value, Click leaves the arguments before it unparsed.
    folder = context.params.get("folder") or next(iter(context.args), ".")
    try:
        file = pq.ParquetFile(Path(folder).expanduser() / "trials.parquet")
        return list(file.read([column])[column].to_pylist() if column else file.schema_arrow.names)
    except (OSError, KeyError, pa.ArrowException):
        return []
