"""A sweep as files and arguments that mean the same on another machine."""

import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..executors.ray import code_upload
from ..sweep.hidden_values import collect_secrets
from ..sweep.load import Sweep, load_sweep
from ..sweep.overrides import read_overrides


@dataclass
class JobBundle:
    sweep: Sweep
    words: list[str]  # the arguments of `vramsweep run`, for a copy of the files that keeps their relative places
    files: set[Path]


def bundle(given: str, overrides: tuple[str, ...], options: dict[str, object], shared_disk: bool = False) -> JobBundle:
    """Checks the sweep here, so that bad input never reaches the cluster."""
    sweep = load_sweep(given, read_overrides(overrides), options, elsewhere=True)
    _refuse_secret_parameters(sweep)
    if shared_disk:
        return JobBundle(sweep, [given, *overrides], set())
    files = code_upload.user_files(sweep)
    path, colon, function = given.rpartition(":") if ".py:" in given else (given, "", "")
    if (file := Path(os.path.expanduser(path))).is_file():
        files.add(file.resolve())
        given = os.path.relpath(file.resolve()) + colon + function
    _refuse_local_weights(sweep)
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in options.items()
        if value
    ]
    return JobBundle(sweep, [given, *overrides, *flags], files)


def _refuse_secret_parameters(sweep: Sweep) -> None:
    """The cluster stores a job's arguments and files, and a template contains them."""
    for point in sweep.all_points:
        for name, value in point.given.items():
            if collect_secrets(value):
                raise InputError(
                    f"{name}: contains a secret, which would be stored with the job; "
                    "read it from an environment variable, and name that in pass_env"
                )


def _refuse_local_weights(sweep: Sweep) -> None:
    for point in sweep.all_points:
        for name, value in point.given.items():
            checkpoint = getattr(value, "checkpoint", None)
            is_local = checkpoint and not (checkpoint.preset or checkpoint.hub_id or os.path.isabs(value))
            if is_local and point.value("weights") != "random":
                raise InputError(
                    f"{name}: the weights in {value} are not sent along; give their absolute path on the nodes"
                )
