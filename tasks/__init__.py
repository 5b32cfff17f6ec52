"""The built-in workloads, in plain PyTorch. They call nothing that a user's task cannot. `TASKS` lists them."""

from typing import NamedTuple


class BuiltIn(NamedTuple):
    """Where a task is, and what vramsweep may assume of it. Its function has the task's name, with _ for -."""

    module: str  # inside this package
    # Every step is like the one before, so a prediction traces one or two and replays the rest. Such a task must never
    # write a file, catch an OOM, read weights that it draws on the host, or leave a tensor in a long-lived cycle.
    steady: bool = False
    runs_script: bool = False  # it runs a user's script, which may import anything and do anything
    # A module of this package, free of torch, whose `describe(params)` says how to get a setting in one's own code.
    counterpart: str | None = None


TASKS = {
    "prefill": BuiltIn("prefill", steady=True),
    "generate": BuiltIn("generate", steady=True),
    "train": BuiltIn("train", steady=True, counterpart="trainer_arguments"),
    "script": BuiltIn("script", runs_script=True),
    "ace-step-part": BuiltIn("studies.ace_step.task"),
    "cogmem-score": BuiltIn("studies.cogmem.task"),
    "figquant-error": BuiltIn("studies.figquant_lora.task"),
    "ternary-train": BuiltIn("studies.ternary_optimizers.task"),
    "turboquant-error": BuiltIn("studies.turboquant.task"),
}
