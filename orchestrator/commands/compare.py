"""Compares two results folders."""

from pathlib import Path

from ..analysis.compare import Comparison, compare
from ..errors import InputError
from ..results.folder import table_named_by
from ..units import parse_share
from .reading import read_folders


def read_share(given: float | str) -> float:
    """A tolerance, written as 5% or as 0.05. Raises ValueError."""
    share = parse_share(f"{given:.17f}" if isinstance(given, float) else str(given).strip())
    if share is None:
        raise ValueError(f"'{given}' is not a share; write it as 5% or 0.05")
    return share


def compare_folders(base: Path, new: Path, memory_tolerance: float, time_tolerance: float | None) -> Comparison:
    for path in (base, new):
        if table_named_by(path) == "history":
            raise InputError(f"{path} may hold many runs of a point; compare folders, or copies of trials.parquet")
    same_folder = base.expanduser().resolve() == new.expanduser().resolve()
    return compare(read_folders([base]), read_folders([new]), memory_tolerance, time_tolerance, same_folder)
