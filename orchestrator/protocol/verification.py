"""The result of comparing predicted with measured memory, for one card and one torch release."""

import math
import platform
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Gt

MAX_ERROR = 0.05
"""The largest relative error of either peak with which a job passes."""


@dataclass(frozen=True)
class PeakComparison:
    measured_bytes: Annotated[int, Gt(0)]
    predicted_bytes: Annotated[int, Gt(0)]

    @property
    def error(self) -> float:
        return (self.predicted_bytes - self.measured_bytes) / self.measured_bytes


@dataclass(frozen=True)
class JobComparison:
    allocated: PeakComparison
    reserved: PeakComparison

    @property
    def passed(self) -> bool:
        return abs(self.get_worst_error()[1]) <= MAX_ERROR

    def get_worst_error(self) -> tuple[str, float]:
        """The name of the peak with the larger absolute error, and its signed error."""
        return max(("allocated", self.allocated.error), ("reserved", self.reserved.error), key=lambda e: abs(e[1]))


@dataclass(frozen=True, kw_only=True)
class Verification:
    card: str
    torch_release: str
    code_digest: str
    node: str
    compared: dict[str, JobComparison]
    skipped: dict[str, str]
    """For each job that the GPU cannot run, the reason."""
    failed: dict[str, str]
    """For each job that has no measurement or no prediction, the error."""

    def list_problems(self) -> list[str]:
        """The reasons why predictions are not verified. Empty if they are."""
        problems = [f"{job} failed" for job in self.failed]
        for job, comparison in self.compared.items():
            if not comparison.passed:
                peak_name, error = comparison.get_worst_error()
                problems.append(f"{job} is off by {error:+.2%} in peak {peak_name}")
        return problems or ([] if self.compared else ["no job ran"])

    def summarize(self) -> str:
        """The value of the column `verification`."""
        if problems := self.list_problems():
            return f"unverified: in `vramsweep calibrate` with torch {self.torch_release}, {'; '.join(problems)}"
        worst_error = max(abs(comparison.get_worst_error()[1]) for comparison in self.compared.values())
        bound = max(math.ceil(worst_error * 1000), 1) / 1000
        skipped = f"; skipped: {', '.join(self.skipped)}" if self.skipped else ""
        scope = f"{len(self.compared)} jobs with torch {self.torch_release}{skipped}"
        return f"verified on {self.node}, within {bound:.1%} ({scope})"


def localize_summary(summary: str) -> str:
    """Replaces the host name in a summary with "here", if it is this machine's."""
    return summary.replace(f"verified on {platform.node()},", "verified here,")


def get_torch_release(version: str) -> str:
    """The major and minor number of a version such as 2.11.0+cu130."""
    return ".".join(version.split(".")[:2])
