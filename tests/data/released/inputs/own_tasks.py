"""A user's tasks. Stored rows name them, so they may gain parameters but never lose any."""

from pathlib import Path
from typing import Annotated, Literal

from orchestrator.params import Size, When


def grow(trial, size: Annotated[int, Size()] = 1):
    import torch

    with trial.stage("load"):
        weights = torch.ones(1024)
    timing = trial.measure(lambda: torch.zeros(size, 1024) + weights[0])
    trial.log("loss", 0.5)
    print("grown to", size)
    public = {"Trial": dir(trial), "Timing": sorted({*dir(timing)} - {*dir(tuple)})}
    trial.save("attributes.json", {name: [n for n in names if n[0] != "_"] for name, names in public.items()})
    return {"close": "mine", "doubled": 2 * size}  # `close` is also one of vramsweep's columns


def typed(
    trial,
    rate: float = 0.1,
    sizes: list[int] | None = None,
    file: Path | None = None,
    label: str = "",
    flag: bool = False,
    mode: Literal["plain", "packed"] = "plain",
    bits: Annotated[int, When(mode="packed")] = 4,
    extra: dict | None = None,
    untyped=None,
):
    pass
