"""Spreads a model over a trial's ranks, with PyTorch's DDP, FSDP2 or tensor parallelism."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from orchestrator import Trial

from .classes import Family
from .tensor_parallel import split_layers

_SHARDABLE = ("none", "nf4", "fp4")


@dataclass
class Split:
    """How a model is to be spread. `apply` does it."""

    trial: Trial
    parallel: str
    offload: bool = False
    mixed: torch.dtype | None = None  # FSDP gathers the weights in this dtype, and computes in it
    prepare: Callable[[Any, Family], Any] | None = None
    """Adds adapters and the like, which must be there before the model is spread. It may return a wrapper."""
    outermost: Any = None
    """The module to call, once `apply` has made it."""

    @classmethod
    def of(cls, trial: Trial, parallel: str | None, **options: Any) -> "Split | None":
        """None for a plain model on one GPU."""
        if options.get("offload"):
            parallel = parallel or "fsdp"
            if not parallel.startswith("fsdp"):
                trial.skip("offload is FSDP's; set parallel=fsdp")
            if trial.device.type == "cpu":
                trial.warn("on a CPU there is nowhere to offload to, so the shards count as the device's memory")
        return cls(trial, parallel, **options) if parallel else None

    @property
    def is_fsdp(self) -> bool:
        return self.parallel.startswith("fsdp")

    @property
    def shards(self) -> bool:
        return self.parallel != "ddp"

    @property
    def replicas(self) -> int:
        """How many batches the ranks work on at once."""
        return 1 if self.parallel == "tp" else self.trial.world_size

    def check_scheme(self, scheme: str) -> None:
        if self.is_fsdp and scheme not in _SHARDABLE:
            self.trial.skip(f"FSDP cannot shard {scheme} weights; use nf4, or parallel=ddp")
        if self.parallel == "tp" and scheme != "none":
            self.trial.skip(f"tp cannot split {scheme} weights; use unquantised ones, or parallel=ddp")

    def apply(self, model: Any, family: Family) -> None:
        """A model that is to be sharded must be on the meta device, and stays there."""
        if not dist.is_initialized():  # one GPU, and no world_size
            backend = "gloo" if self.trial.device.type == "cpu" else "cpu:gloo,cuda:nccl"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        with torch.device("meta") if self.shards else self.trial.device:
            self.outermost = self.prepare(model, family) if self.prepare else model
        if self.parallel == "tp":
            split_layers(self.trial, model, self._mesh())
        elif self.is_fsdp:
            self._fully_shard(model)
        elif self.prepare:  # replicas that only infer have nothing to tell one another
            # The ranks have one seed, and so the same weights. Other families have parts that a batch may not reach.
            self.outermost = torch.nn.parallel.DistributedDataParallel(
                self.outermost, init_sync=False, find_unused_parameters=family != "causal"
            )

    def unsynchronised(self) -> contextlib.AbstractContextManager[object]:
        """For each batch of a step but the last. FSDP reduces after each, or it would hold whole gradients."""
        return self.outermost.no_sync() if self.parallel == "ddp" else contextlib.nullcontext()

    def _mesh(self) -> Any:
        return dist.device_mesh.init_device_mesh(self.trial.device.type, (self.trial.world_size,))

    def _fully_shard(self, model: Any) -> None:
        from torch.distributed import fsdp

        from .shards import show_as_packed

        show_as_packed(model)
        options: dict[str, Any] = {"mesh": self._mesh()}
        if self.mixed:
            options["mp_policy"] = fsdp.MixedPrecisionPolicy(self.mixed, reduce_dtype=torch.float32)
        if self.offload:
            options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=self.trial.device.type != "cpu")
        for layer in _layers(model):
            fsdp.fully_shard(layer, reshard_after_forward=self.parallel == "fsdp", **options)
        fsdp.fully_shard(self.outermost, reshard_after_forward=False, **options)  # backward needs the rest at once


def _layers(model: Any) -> list[torch.nn.Module]:
    """The repeated blocks, which FSDP gathers one at a time. transformers names their classes."""
    names = {name for part in model.modules() for name in getattr(part, "_no_split_modules", None) or ()}

    def inside(module: torch.nn.Module) -> list[torch.nn.Module]:
        found = []
        for child in module.children():
            is_block = type(child).__name__ in names if names else not isinstance(child, torch.nn.ModuleList)
            found += [child] if isinstance(module, torch.nn.ModuleList) and is_block else inside(child)
        return found

    return list(dict.fromkeys(inside(model)))


def without_gradients(split: Split | None) -> contextlib.AbstractContextManager[object]:
    """DTensors do not work in inference mode."""
    return torch.no_grad() if split and split.shards else torch.inference_mode()
