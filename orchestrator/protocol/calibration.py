"""What timing kernels on one card has found."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Calibration:
    gpu_name: str
    torch: str
    launch_s: float
    """The host's cost of the cheapest operator."""
    sustained_flops: float
    """Of large products at the power limit."""
    tables: dict[str, dict[str, list[Any]]]
    """Each has `axes`, and `microseconds` at every point of their grid, or None where the card has no such kernel."""
