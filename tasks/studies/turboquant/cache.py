"""A transformers cache that holds keys and values only as TurboQuant's packed bytes.

This module needs transformers at import, so tasks import it inside their functions.
"""

from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .codec import shared_codec

# A long past is decoded this many coordinates at a time, so that its float32 temporaries stay small.
_SLICE = 2**22


def turboquant_cache(config: Any, bits: int) -> Any:
    """The model's usual cache, with its attention layers packed. Recurrent states stay as they are."""
    if config.is_encoder_decoder:
        raise NotImplementedError("the TurboQuant cache is for decoder-only models")
    cache = DynamicCache(config=config)
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer:
            cache.layers[index] = _FullLayer(bits)
        elif type(layer) is DynamicSlidingWindowLayer:
            cache.layers[index] = _SlidingLayer(bits, sliding_window=layer.sliding_window)
        elif isinstance(layer, DynamicLayer):
            raise NotImplementedError(f"TurboQuant cannot pack this model's {type(layer).__name__}")
    if not any(isinstance(layer, _Packing) for layer in cache.layers):
        raise NotImplementedError("this model keeps no keys and values for TurboQuant to pack")
    return cache


class _Packing:
    """`keys` and `values` hold a row of bytes for each token and head, so cropping and reordering work unchanged.

    Attention reads the past decoded, one layer at a time, and the tokens of the current pass as they are.
    """

    def __init__(self, bits: int, **settings: Any) -> None:
        super().__init__(**settings)
        self._bits = bits
        self.head_size = self.plain_row_bytes = 0  # of a key, and of a key and a value before packing

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        fresh = (key_states, value_states)
        self.head_size = key_states.shape[-1]
        self.plain_row_bytes = sum(states.shape[-1] * states.element_size() for states in fresh)
        codecs = [
            shared_codec(states.shape[-1], self._bits, unbiased, states.device)
            for states, unbiased in zip(fresh, (True, False), strict=True)
        ]
        rows = [codec.encode(states) for codec, states in zip(codecs, fresh, strict=True)]
        stored = super().update(*rows, *args, **kwargs)  # type: ignore[misc]
        keys, values = map(_with_past, codecs, stored, fresh)
        return keys, values


class _FullLayer(_Packing, DynamicLayer):
    pass


class _SlidingLayer(_Packing, DynamicSlidingWindowLayer):
    pass


def _with_past(codec: Any, stored: torch.Tensor, fresh: torch.Tensor) -> torch.Tensor:
    batch, heads, new, size = fresh.shape
    past = stored.shape[2] - new
    if not past:
        return fresh
    states = fresh.new_empty(batch, heads, past + new, size)
    stride = max(_SLICE // (batch * heads * size), 1)
    for start in range(0, past, stride):
        end = min(start + stride, past)
        states[:, :, start:end] = codec.decode(stored[:, :, start:end])
    states[:, :, past:] = fresh
    return states
