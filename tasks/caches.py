"""Makes a TurboQuant KV cache for a transformers model, and measures the size of any KV cache."""

from typing import Any

import torch

from .signatures import get_signature


def cache_argument(model: Any, bits: int) -> dict[str, Any]:
    """An empty TurboQuant cache, under the name that this version of transformers gives it."""
    from .studies.turboquant.cache import turboquant_cache

    name = "cache" if "cache" in get_signature(model.forward).parameters else "past_key_values"
    return {name: turboquant_cache(model.config, bits)}


def stored_bytes(output: Any) -> int | None:
    """The bytes of the keys and values in a model output's cache. Recurrent states are not counted."""
    tensors = [getattr(layer, name, None) for layer in _layers(output) for name in ("keys", "values")]
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor)) or None


def compression(output: Any) -> dict[str, float]:
    """A TurboQuant cache's compression ratio (unpacked bytes over packed bytes) and its head size."""
    layers = [layer for layer in _layers(output) if getattr(layer, "head_size", 0)]
    plain = sum(layer.keys.shape[:-1].numel() * layer.plain_row_bytes for layer in layers)
    packed = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    return {"compression_ratio": plain / packed, "head_size": layers[-1].head_size}


def _layers(output: Any) -> list[Any]:
    fields = dict(output) if isinstance(output, dict) else {}
    cache = fields.get("cache", fields.get("past_key_values"))
    parts = [getattr(cache, name, cache) for name in ("self_attention_cache", "cross_attention_cache")]
    return list({id(layer): layer for part in parts for layer in getattr(part, "layers", ())}.values())
