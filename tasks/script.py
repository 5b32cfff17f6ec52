import os
import shlex
import string
from pathlib import Path
from typing import Annotated, Any, Literal

from orchestrator import Trial
from orchestrator.params import Source, Template

from .script_accelerate import follow_accelerate_config
from .script_program import Program
from .script_updates import Updates

_YIELDED = ("until", "worst_case", "accelerate_config")


class _SourceText:
    """Formats as `text` in `{name}`, and as the parsed `value` in a field with a format spec, such as `{lr:.0e}`."""

    def __init__(self, text: str, value: Any) -> None:
        self._text, self._value = text, value

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return repr(self._value)

    def __format__(self, format_spec: str) -> str:
        return format(self._value, format_spec) if format_spec else self._text


def script(
    trial: Trial,
    script: Annotated[Path, Source()],
    args: Annotated[str, Template(own=("trial_dir", "device", "ranks"), yields=_YIELDED)] = "",
    cwd: Path | None = None,
    seed: int = 0,
    warmup: int = 2,
    steps: int = 5,
    repeat: int | str | None = None,
    until: Literal["steps", "end"] = "steps",
    worst_case: bool = False,
    accelerate_config: str | Path | None = None,
    **params: Any,
) -> None:
    """Run an existing Python script unchanged, with `{name}` in `args` replaced by any parameter of that name.

    A script that trains is timed from one optimizer step to the next, and stopped after `warmup` + `steps` of them,
    unless `until` is `end`. With `worst_case`, a transformers Trainer also takes a step on its longest examples and
    evaluates once. It runs in `cwd`, or else in its own folder. `{trial_dir}` is an empty folder for this trial,
    deleted afterwards, and `{device}` is cuda or cpu. With `world_size`, which `{ranks}` then is, it runs as under
    torchrun, or as under `accelerate launch` with the file `accelerate_config`.
    """
    source_texts = params.pop("_source_texts", {})
    fields = {"ranks": trial.world_size} | params | {"seed": seed, "warmup": warmup, "steps": steps, "repeat": repeat}
    fields |= {"until": until, "worst_case": worst_case, "trial_dir": trial.folder, "device": trial.device.type}
    fields["accelerate_config"] = accelerate_config
    fields |= {name: _SourceText(text, fields[name]) for name, text in source_texts.items()}
    words = shlex.split(args)  # before filling in, so that a value with spaces or quotes stays one argument
    taken = {name for word in words for _, name, _, _ in string.Formatter().parse(word)}  # these are the script's own
    if accelerate_config and "accelerate_config" not in taken:
        follow_accelerate_config(Path(accelerate_config))
    os.chdir(cwd or script.parent)
    program = Program(script, [word.format_map(fields) for word in words])

    def stop() -> None:
        program.interrupt()
        trial.stop()

    to_the_end = until == "end" and "until" not in taken
    updates = Updates(trial, warmup, None if to_the_end else stop, worst_case and "worst_case" not in taken)
    with updates.followed():
        program.run()
    updates.after_the_end()
