"""DTensor, FSDP and DDP on traced tensors. Their collectives go to measure/emulated_group.py, which is traced too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import _disable_current_modes

from ...measure.sharding import local
from ..kernels import fsdp_copies, synced_norm
from ..rounding import ceil_div
from ..tracing.fake_device import without_fake_device
from ..tracing.tracer import Tracer
from . import collective_times
from .patching import (
    has_kernel,
    replace,
    replace_kernel,
    replaced,
    require,
    trace_inside,
    when_imported,
    wrap,
    wrap_everywhere,
)

_UPDATES = ("add", "addcdiv", "addcmul", "div", "lerp", "mul")  # those of an optimizer, each element on its own
_DEEPSPEED = "deepspeed.accelerator.cuda_accelerator"
_FSDP = "torch.distributed.fsdp._fully_shard"
_SCHEMA = "torch.distributed.tensor._op_schema"
_PROPAGATOR = "torch.distributed.tensor._sharding_prop"


def install(tracer: Tracer, before_subclasses: Callable[[], None]) -> None:
    """`before_subclasses` is called before any DTensor is made."""
    if not torch.distributed.is_available():
        return

    def make_mesh(initialise: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        before_subclasses()
        _trace_inside_collectives()
        initialise(*args, **kwargs)

    wrap("torch.distributed.device_mesh:DeviceMesh.__init__", make_mesh)
    when_imported(_PROPAGATOR, _patch_propagation)
    when_imported(_FSDP, partial(_patch_fsdp, tracer))
    collective_times.install(tracer)
    wrap("torch.nn.modules._functions:SyncBatchNorm.forward", _synced_norm, static=True)
    for name, kernel in synced_norm.KERNELS.items():
        replace_kernel(f"aten::{name}", kernel, "Meta")
    # On a machine with a driver, DeepSpeed would ask NVML about a real GPU.
    when_imported(_DEEPSPEED, lambda: replace(f"{_DEEPSPEED}:CUDA_Accelerator._init_pynvml", lambda _: None))
    # It compares the ranks' parameters by reading tensors from C++, and holds no memory.
    replace("torch.distributed:_verify_params_across_processes", lambda *_: None)


def _synced_norm(forward: Callable[..., Any], *args: Any) -> Any:
    """It looks for ranks that had no examples, by values that are unknown here; but not while a graph is captured."""
    with replaced("torch.cuda:is_current_stream_capturing", lambda: True):
        return forward(*args)


def _trace_inside_collectives() -> None:
    """Each makes its result with ordinary operators, and hands that to the process group."""
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith(("_c10d_functional::", "_dtensor::")) and has_kernel(name, "CompositeExplicitAutograd"):
            trace_inside(name)


def _patch_fsdp(tracer: Tracer) -> None:
    """Give each FSDP operator its modelled kernel. One that has none is traced through its device-generic kernel."""
    kernels = fsdp_copies.kernels(tracer.gpu)
    for name in torch._C._dispatch_get_all_op_names():
        if name in kernels:
            trace_inside(name, partial(without_fake_device, kernels[name]))
        elif name.startswith("fsdp::") and has_kernel(name, "CompositeExplicitAutograd"):
            trace_inside(name, partial(_run_generic_kernel, tracer, name))
    replace(f"{_FSDP}._fsdp_param:_chunk_with_empty", _first_chunk)
    for name in _UPDATES:
        wrap(f"torch:_foreach_{name}_", _update_shards)


def _run_generic_kernel(tracer: Tracer, name: str, /, *args: Any, **kwargs: Any) -> Any:
    if has_kernel(name, "CUDA"):
        tracer.warn(f"{name} has no rule for its CUDA kernel and was traced as on a CPU, so the peak may differ")
    return require(name)._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def _first_chunk(tensor: torch.Tensor, num_chunks: int, dim: int) -> list[torch.Tensor]:
    """FSDP cuts each parameter into a view for every rank, and keeps one. Only rank 0 is ever traced."""
    return [tensor.narrow(dim, 0, ceil_div(tensor.shape[dim], num_chunks))] * num_chunks


def _update_shards(update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Where shards line up, DTensor comes to this too, but in a time that grows with the square of their number."""
    lists = [arg for arg in args if isinstance(arg, list | tuple) and arg and isinstance(arg[0], torch.Tensor)]
    layouts = [[getattr(each, "_spec", None) for each in tensors] for tensors in lists]
    if not (lists and all(map(all, layouts))) or any(isinstance(arg, torch.Tensor) for arg in args):
        return update(*args, **kwargs)
    splits = [[(spec.mesh, spec.placements, spec.shape) for spec in specs] for specs in layouts]  # type: ignore[union-attr]
    if any(other != splits[0] for other in splits) or any(p.is_partial() for split in splits[0] for p in split[1]):
        return update(*args, **kwargs)
    update(*([*map(local, arg)] if any(arg is each for each in lists) else arg for arg in args), **kwargs)
    return args[0]


def _patch_propagation() -> None:
    """To learn a result's shape, DTensor runs the operator once on fake tensors of the whole size."""

    def unseen(propagate: Callable[..., Any], *args: Any) -> Any:
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            return propagate(*args)

    def on_the_host(spec: Any) -> torch.Tensor:
        shape, strides, dtype = spec.tensor_meta
        return torch.empty_strided(shape, strides, dtype=dtype)

    wrap(f"{_PROPAGATOR}:ShardingPropagator._propagate_tensor_meta_non_cached", unseen)
    # Random weights have no values to keep apart between ranks.
    wrap_everywhere("torch.distributed.tensor._random:is_rng_supported_mesh", lambda *_: False)
    replace(f"{_SCHEMA}:_rebuild_tensor_from_dtensor_meta", on_the_host)
