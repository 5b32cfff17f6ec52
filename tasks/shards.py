"""Gives a sharded model its values. Only this rank's part of each weight is made, so the whole never has to fit."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from . import quantize

Stored = dict[tuple[torch.nn.Module, str], Tensor]
"""A checkpoint's tensors, by the module that each belongs in and its name there."""

_DEVIATION = 0.02


def empty_model(build: Callable[[], Any], bnb: Any, storage: torch.dtype) -> Any:
    """On the meta device. FSDP shards only floats, so 4-bit weights will lie in tensors of the dtype `storage`."""
    with torch.device("meta"):
        model = build()
    if bnb:
        bnb.bnb_4bit_quant_storage = storage
        model.hf_quantizer = quantizer = quantize.quantizer_for(bnb)
        quantizer.preprocess_model(model, device_map={"": "meta"})
        quantizer.postprocess_model(model)
    return model


def mapped_checkpoint(model: Any, auto: Any, folder: str, device: torch.device) -> Stored:
    """In its own dtype, a checkpoint's files are mapped and not read. So a rank touches only the pages of its part."""
    with _uncounted(device):
        options = {"trust_remote_code": True} if type(model).__module__.startswith("transformers_modules") else {}
        config = type(model.config).from_dict(model.config.to_dict() | {"dtype": None, "quantization_config": None})
        vars(config).pop("quantization_config", None)
        whole = auto.from_pretrained(folder, config=config, dtype="auto", use_kernels=False, **options)
    modules = dict(model.named_modules())
    return {
        (modules[path], name): tensor
        for path, module in whole.named_modules()
        if path in modules
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    }


def _uncounted(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Where the CPU stands in for the GPU, the mapped files would count as memory on it."""
    return _disable_current_modes() if device.type == "cpu" else contextlib.nullcontext()


def _packed_layers(model: Any) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "quant_storage")]


def show_as_packed(model: Any) -> None:
    """Give each 4-bit layer a weight of the packed size, for FSDP to shard. `fill` packs the values."""
    for layer in _packed_layers(model):
        weight, count = layer.weight, layer.in_features * layer.out_features
        layer.packing = {name: getattr(weight, name) for name in ("blocksize", "compress_statistics", "quant_type")}
        packed = torch.empty(count // (2 * layer.quant_storage.itemsize), 1, dtype=layer.quant_storage, device="meta")
        layer.weight = torch.nn.Parameter(packed, requires_grad=False)


def fill(model: Any, stored: Stored, device: torch.device, dtype: torch.dtype, offload: bool) -> None:
    """What the checkpoint lacks is random. With `offload`, the parameters end up on the host."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, made := torch.ones_like(buffer, device=device))
            if (module, name) in stored:
                _copy_own_part(made, stored[module, name])
    packed, done = set(_packed_layers(model)), set()
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if id(parameter) in done:  # it is tied to an earlier one
                continue
            done.add(id(parameter))
            made, whole = torch.empty_like(parameter, device=device), stored.get((module, name))
            if module in packed and name == "weight":
                whole = _pack(module, whole, device, dtype)
            if whole is not None:
                _copy_own_part(made, whole)
            elif made.dim() > 1 and "lora_B" not in path:
                _local(made).normal_(std=_DEVIATION)
            else:
                _local(made).fill_(made.dim() == 1 and name == "weight")  # a norm's weight is 1, and a bias 0
            made = made.to("cpu") if offload else made
            # In place, because FSDP and tied modules refer to the parameter.
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(made, parameter.requires_grad))


def _pack(layer: Any, matrix: Tensor | None, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The layer's whole packed weight. Its scales stay whole on every rank, as they do under Trainer's FSDP."""
    import bitsandbytes as bnb

    values = torch.empty(layer.out_features, layer.in_features, dtype=dtype, device=device)
    if matrix is None:
        values.normal_(std=_DEVIATION)
    else:
        _copy_own_part(values, matrix)
    packed: Tensor
    packed, layer.quant_state = bnb.functional.quantize_4bit(values, quant_storage=layer.quant_storage, **layer.packing)
    return packed


def _local(tensor: Any) -> Tensor:
    local: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local


def _copy_own_part(target: Any, whole: Tensor) -> None:
    local = _local(target)
    with _uncounted(local.device), torch.no_grad():
        for placement in getattr(target, "placements", ()):
            if placement.is_shard():
                size, mesh = whole.shape[placement.dim], target.device_mesh
                start = min(mesh.get_local_rank() * -(-size // mesh.size()), size)
                whole = whole.narrow(placement.dim, start, local.shape[placement.dim])
        local.copy_(whole)


def offloaded_bytes(model: Any, optimizer: torch.optim.Optimizer) -> int:
    """What one rank keeps on the host: its part of the weights, of their gradients and of the optimizer's state."""
    weights = sum(_local(each).nbytes * (1 + each.requires_grad) for each in model.parameters())
    states = (each for state in optimizer.state.values() for each in state.values() if isinstance(each, Tensor))
    return int(weights + sum(_local(each).nbytes for each in states))
