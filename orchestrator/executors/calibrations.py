"""The user's own calibrations: a file for each card, which predictions prefer to what is shipped."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Self

import pydantic

from ..errors import InputError
from ..protocol.calibration import Calibration


class _Table(pydantic.BaseModel):
    axes: list[Annotated[list[pydantic.PositiveInt], pydantic.Field(min_length=2)]]
    microseconds: list[Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)] | None]

    @pydantic.model_validator(mode="after")
    def _is_a_grid(self) -> Self:
        if any(axis != sorted(set(axis)) for axis in self.axes):
            raise ValueError("an axis does not rise")
        if len(self.microseconds) != math.prod(map(len, self.axes)):
            raise ValueError("a table has not one time for each point of its axes")
        return self


class _File(pydantic.BaseModel):
    """Users copy and edit these, and a wrong number would go into every time."""

    gpu_name: str
    torch: str
    launch_s: Annotated[float, pydantic.Field(gt=0, lt=1)]
    sustained_flops: Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
    tables: dict[str, _Table]


_ADAPTER = pydantic.TypeAdapter(_File)


def path_for(card: str) -> Path:
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return home / "vramsweep" / "calibrations" / f"{card}.json"


def read(cards: Iterable[str]) -> dict[str, Calibration]:
    """Of those cards that have one."""
    files = {card: read_file(path_for(card), _ADAPTER, "calibration") for card in sorted(cards)}
    return {card: Calibration(**file.model_dump()) for card, file in files.items() if file}


def read_file[T](path: Path, adapter: pydantic.TypeAdapter[T], content_name: str) -> T | None:
    """Validates a file that `vramsweep calibrate` wrote. None if it does not exist."""
    if not path.is_file():
        return None
    try:
        return adapter.validate_json(path.read_text("utf-8-sig"), strict=True)
    except (OSError, ValueError) as problem:
        why = _first_fault(problem) if isinstance(problem, pydantic.ValidationError) else problem
        raise InputError(f"{path}: no {content_name} ({why}); delete it, or run `vramsweep calibrate`") from None


def _first_fault(problem: pydantic.ValidationError) -> str:
    fault = problem.errors()[0]
    return ": ".join(filter(None, (".".join(map(str, fault["loc"])), fault["msg"])))
