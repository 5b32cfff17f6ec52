"""Tasks for the benchmarks."""

import os
import time

from orchestrator import Trial


def empty(trial: Trial) -> None:
    pass


def nap(trial: Trial) -> dict[str, float | str]:
    began = time.time()
    time.sleep(1)
    return {
        "began": began,
        "ended": time.time(),
        "slot": f"{os.environ['NODE_NAME']}/{os.environ['CUDA_VISIBLE_DEVICES']}",
    }


def many_metrics(trial: Trial, count: int) -> dict[str, float]:
    return {f"metric_{index}": index / 2 for index in range(count)}
