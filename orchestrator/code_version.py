"""A digest of vramsweep's own code, as far as it bears on a trial's figures. A row is reused only while it holds."""

import importlib
from functools import cache
from pathlib import Path

from . import digests

# A trial's process imports none of these. Any other folder counts, so a new one cannot be forgotten.
_OUTSIDE_TRIALS = {"analysis", "cli", "clusters", "commands", "present", "results", "schedule", "search", "sweep"}


def tasks_folder() -> Path:
    return Path(importlib.import_module("orchestrator.tasks").__path__[0])


def sources(predicted: bool) -> list[Path]:
    """The files that a measured or a predicted trial may run, and the calibrations that it may read."""
    package = Path(__file__).parent
    # In a checkout the tasks lie beside the package, so they are listed apart.
    left_out = _OUTSIDE_TRIALS | ({"tasks"} if predicted else {"tasks", "prediction"})
    found = sorted([*package.rglob("*.py"), *package.glob("prediction/timing/*.json")])
    ours = [path for path in found if path.relative_to(package).parts[0] not in left_out]
    return [*ours, *sorted(tasks_folder().rglob("*.py"))]


@cache
def digest(predicted: bool) -> str:
    return digests.of_value([digests.of_file(path) for path in sources(predicted)])
