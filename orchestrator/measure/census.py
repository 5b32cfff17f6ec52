"""Finds the tensors of a model, an optimizer and a cache, and says which column of the breakdown each counts in."""

import re
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from ..protocol.columns import Columns
from . import sharding
from .sharding import Getter

Named = Iterator[tuple[str, torch.Tensor]]

CACHE_FIELDS = ("cache", "past_key_values", "cache_params")
"""What a KV cache is called, as a variable or in a model's output."""
_HEAD = re.compile(
    r"(^|\.)(lm_head(\.decoder)?|embed_out|proj_out|predictions\.decoder|vocab_projector)(\.base_layer)?$"
)
_ADAPTER = re.compile("lora_|ia3_|adapter|prompt_encoder")
_PACKED = (torch.uint8, torch.int8, torch.int32, torch.float8_e4m3fn)
_EMPTY = {type(None), bool, int, float, str, torch.dtype, torch.Size}
_NOT_ENTERED = (torch.nn.Module, type)
_VISION_MODULES = {"visual", "vision_tower", "vision_model", "vision_encoder"}


def tensors_in(thing: Any, depth: int = 6) -> Iterator[torch.Tensor]:
    """The tensors in nested containers and in objects' attributes, without entering modules."""
    if isinstance(thing, torch.Tensor):
        yield thing
    elif depth and type(thing) not in _EMPTY and not isinstance(thing, _NOT_ENTERED):
        if isinstance(thing, dict):
            inside: Iterable[Any] = thing.values()
        elif isinstance(thing, list | tuple):
            inside = thing
        else:
            inside = getattr(thing, "__dict__", {}).values()
        for item in list(inside):
            yield from tensors_in(item, depth - 1)


def _quantisation_state(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """bitsandbytes keeps scales outside the parameters: on the weight, and for int8 later on the layer."""
    weight = module._parameters.get("weight")
    holders = (weight, "quant_state"), (module, "quant_state"), (weight, "SCB"), (module.__dict__.get("state"), "SCB")
    for holder, name in holders:
        yield from tensors_in(getattr(holder, name, None))


def modules(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """What `named_modules` yields. That passes each module up through a generator for every level, which is slow."""
    found: dict[int, tuple[str, torch.nn.Module]] = {}
    waiting = [("", model)]
    while waiting:
        path, module = named = waiting.pop()
        if id(module) not in found:
            found[id(module)] = named
            if children := module._modules:
                prefix = f"{path}." if path else ""
                waiting += [(prefix + name, child) for name, child in reversed(children.items()) if child is not None]
    return list(found.values())


def weights(model: torch.nn.Module) -> Iterator[tuple[str, Getter]]:
    """Each weight's column, and a way to get it again that keeps nothing alive."""
    for path, module in modules(model):
        yield from weights_of(path, module)


def weights_of(path: str, module: torch.nn.Module) -> Iterator[tuple[str, Getter]]:
    """The same for one module, without those inside it."""
    for column, name, get in sharding.hidden_weights(module):
        yield "adapter_bytes" if _ADAPTER.search(name) else column, get
    if not (module._parameters or module._buffers):
        return
    packed = _packed_count(module) is not None
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        column = "packed_weights_bytes" if packed and name != "bias" else "other_weights_bytes"
        if tensor is not None and sharding.is_shard(tensor):
            column = "sharded_weights_bytes"
        # Through its module: `Module.to` refuses to swap a parameter that has a weak reference.
        yield (
            "adapter_bytes" if _ADAPTER.search(f"{path}.{name}") else column,
            partial(_own, weakref.ref(module), name),
        )
    if packed:
        yield from (("packed_weights_bytes", weakref.ref(tensor)) for tensor in _quantisation_state(module))


def heads(named: list[tuple[str, torch.nn.Module]]) -> Iterator[tuple[str, int]]:
    """The path and the width of each layer that makes a language model's logits."""
    for path, module in named:
        if _HEAD.search(path) and isinstance(width := vars(module).get("out_features"), int):
            yield path, width


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _own(owner: weakref.ref[torch.nn.Module], name: str) -> torch.Tensor | None:
    module = owner()
    for held in (module._parameters, module._buffers) if module is not None else ():
        if name in held:  # TorchScript's have no `get`
            return held[name]
    return None


def gradients(parameters: Iterable[torch.Tensor]) -> Named:
    return (("gradient_bytes", grad) for p in parameters if (grad := p.grad) is not None)


def optimizer_state(optimizer: torch.optim.Optimizer) -> Named:
    return (("optimizer_bytes", tensor) for tensor in tensors_in(list(optimizer.state.values())))


def _packed_count(module: torch.nn.Module) -> int | None:
    """How many weights a linear layer holds in a packed form; None for any other module."""
    sizes = vars(module)  # a module's own attribute lookup is slow to fail
    if "in_features" not in sizes or "out_features" not in sizes:
        return None
    own = (*module._parameters.values(), *module._buffers.values())
    is_4_bit = sizes.get("quant_state") is not None  # under FSDP, its bytes lie in a tensor of floats
    if not is_4_bit and not any(tensor is not None and tensor.dtype in _PACKED for tensor in own):
        return None
    return int(sizes["in_features"] * sizes["out_features"])


def transformers_model(model: torch.nn.Module) -> torch.nn.Module | None:
    """The outermost model of transformers in it, which a wrapper such as peft's may hold."""
    return next((module for module in model.modules() if hasattr(type(module), "can_generate")), None)


def what_was_built(model: torch.nn.Module) -> Columns:
    if (inner := transformers_model(model)) is None:
        return Columns()
    configs = (getattr(part, "config", None) for part in inner.modules() if hasattr(type(part), "can_generate"))
    kinds = {kind for config in configs if isinstance(kind := getattr(config, "_attn_implementation", None), str)}
    return Columns(
        model_class=type(inner).__name__,
        attention_used="+".join(sorted(kinds)) or None,
        stored_quantization=_stored_scheme(getattr(inner, "hf_quantizer", None)),
    )


def _stored_scheme(quantizer: Any) -> str | None:
    """By the names of the parameter `quantization`, where it has one."""
    if not getattr(quantizer, "pre_quantized", False):
        return None
    settings = quantizer.quantization_config
    if settings.quant_method == "bitsandbytes":
        return "int8" if settings.load_in_8bit else str(settings.bnb_4bit_quant_type)
    return str(getattr(settings.quant_method, "value", settings.quant_method))


def parameter_counts(models: Iterable[torch.nn.Module]) -> Columns:
    """Logical counts: a packed layer counts its weights, not its bytes, and tied weights count once."""
    total = trainable = vision = 0
    seen: set[int] = set()
    for model in models:
        all_vision = getattr(model, "main_input_name", None) == "pixel_values"
        for path, module in modules(model):
            if id(module) in seen or not (module._parameters or module._buffers):
                continue
            seen.add(id(module))
            count = _packed_count(module) or 0
            own = [
                p
                for name, p in module._parameters.items()
                if p is not None and id(p) not in seen and p.is_floating_point() and (name == "bias" or not count)
            ]
            seen.update(map(id, own))
            count += sum(p.numel() for p in own)
            total += count
            trainable += sum(p.numel() for p in own if p.requires_grad)
            if all_vision or _VISION_MODULES.intersection(path.split(".")):
                vision += count
    return Columns(total_parameters=total, trainable_parameters=trainable, vision_parameters=vision)
