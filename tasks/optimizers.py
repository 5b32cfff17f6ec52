"""The optimizers of the `train` task."""

from typing import Literal

import torch

from orchestrator import Trial

Optimizer = Literal["adamw", "adamw-fused", "sgd", "adafactor", "adamw-8bit", "paged-adamw", "paged-adamw-8bit"]

FOR_SHARDS = ("adamw", "adamw-fused", "sgd")  # the others do not work on DTensors
_RATE = 1e-5
_BITSANDBYTES = {"adamw-8bit": "AdamW8bit", "paged-adamw": "PagedAdamW32bit", "paged-adamw-8bit": "PagedAdamW8bit"}


def make_optimizer(trial: Trial, name: str, parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
    foreach = parameters[0].device.type != "cpu"  # PyTorch's default on a GPU, made explicit
    if name == "adamw":
        return torch.optim.AdamW(parameters, _RATE, foreach=foreach)
    if name == "adamw-fused":
        return torch.optim.AdamW(parameters, _RATE, fused=True)
    if name == "sgd":
        return torch.optim.SGD(parameters, _RATE, foreach=foreach)
    if name == "adafactor":
        return torch.optim.Adafactor(parameters, _RATE)
    if name.startswith("paged"):
        if trial.device.type == "cpu":
            trial.skip("a paged optimizer needs a GPU")
        trial.warn("paged optimizer state lies outside the allocator: no peak here counts it, and no cap limits it")
    import bitsandbytes

    optimizer: torch.optim.Optimizer = getattr(bitsandbytes.optim, _BITSANDBYTES[name])(parameters, _RATE)
    return optimizer
