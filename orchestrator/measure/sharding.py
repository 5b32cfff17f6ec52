"""Names what parallel training holds, for the breakdown: shards, gathered weights and communication buffers.

PyTorch has no public way to reach these. What a release keeps elsewhere goes unnamed, and counts as activations.
"""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

Getter = Callable[[], Tensor | None]
Name = Callable[[Iterable[tuple[str, Tensor]]], None]

_FSDP2, _FSDP1 = "torch.distributed.fsdp._fully_shard", "torch.distributed.fsdp._flat_param"
# Each of these methods is given a tensor of that column, or a list of them, at that position or under that name.
_PASSING = (
    (f"{_FSDP2}._fsdp_collectives", "DefaultAllGather.__call__", "communication_bytes", 1, "output_tensor"),
    (f"{_FSDP2}._fsdp_collectives", "DefaultReduceScatter.__call__", "communication_bytes", 2, "input_tensor"),
    (f"{_FSDP2}._fsdp_param_group", "foreach_reduce", "gradient_bytes", 1, "unsharded_grads"),
    (f"{_FSDP2}._fsdp_param", "alloc_storage", "gathered_bytes", 0, "tensor"),
    (_FSDP1, "FlatParamHandle._all_gather_flat_param", "gathered_bytes", 1, "padded_unsharded_flat_param"),
)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_shard(tensor: Tensor) -> bool:
    return any(placement.is_shard() for placement in getattr(tensor, "placements", ()))


def hidden_weights(module: torch.nn.Module) -> Iterator[tuple[str, str, Getter]]:
    """What FSDP holds for one module: each tensor's column, its parameter's name, and a way to get it again.

    The module itself shows a parameter's shard at some times, and its gathered copy at others.
    """
    if hasattr(type(module), "_get_fsdp_state"):
        state = module._get_fsdp_state()  # type: ignore[operator]
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for held in (held for group in groups if group for held in group.fsdp_params):
            owner, name = weakref.ref(held), getattr(held, "_param_fqn", None) or ""
            yield "sharded_weights_bytes", name, partial(_attribute, owner, "sharded_param")
            yield "gathered_bytes", "", partial(_attribute, owner, "_unsharded_param")
    elif (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is not None:
        owner = weakref.ref(vars(module)["_handle"])
        yield "sharded_weights_bytes", "", partial(_attribute, owner, "flat_param", "_local_shard")
        yield "gathered_bytes", "", partial(_attribute, owner, "flat_param", "_full_param_padded")
        if hasattr(flat, "_saved_grad_shard"):
            yield "gradient_bytes", "", partial(_attribute, owner, "flat_param", "_saved_grad_shard")


def _attribute(owner: Callable[[], Any], *names: str) -> Tensor | None:
    found = owner()
    for name in names:
        found = getattr(found, name, None)
    return found if isinstance(found, Tensor) else None


@contextlib.contextmanager
def passing_tensors_named(name: Name) -> Iterator[None]:
    """Has `name` called with the tensors that FSDP makes and drops within a step."""

    def naming(function: Callable[..., Any], column: str, position: int, keyword: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            given = args[position] if position < len(args) else kwargs.get(keyword, [])
            if isinstance(given, list):  # before the call, which empties it
                name((column, tensor) for tensor in given)
            returned = function(*args, **kwargs)
            if isinstance(given, Tensor):
                name([(column, given)])
            return returned

        return call

    with contextlib.ExitStack() as patches:
        for module, path, *what in _PASSING:
            *owners, attribute = path.split(".")
            owner = getattr(sys.modules.get(module), owners[0], None) if owners else sys.modules.get(module)
            if function := getattr(owner, attribute, None):
                patches.enter_context(mock.patch.object(owner, attribute, naming(function, *what)))  # type: ignore[arg-type]
        yield


class Buckets(NamedTuple):
    """DDP's. They last as long as it does, have room for every gradient, and are held by no Python object."""

    size: int = 0
    hold_the_gradients: bool = False

    def beside(self, gradient_bytes: int) -> int:
        return max(self.size - gradient_bytes, 0) if self.hold_the_gradients else self.size


def ddp_buckets(models: Iterable[torch.nn.Module]) -> Buckets | None:
    wrappers = [model for model in models if isinstance(model, torch.nn.parallel.DistributedDataParallel)]
    size = sum(local(each).nbytes for wrapper in wrappers for each in wrapper.parameters() if each.requires_grad)
    return Buckets(size, any(wrapper.gradient_as_bucket_view for wrapper in wrappers)) if wrappers else None
