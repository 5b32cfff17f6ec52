"""In inference, torch.nn's attention layers each call one big operator. These spell out what it runs on CUDA.

When a variable is rebound decides when a tensor is freed, so the order and the names here are part of the model.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear, scaled_dot_product_attention

from ..errors import Untraceable

# Other head sizes are refused, since scaled_dot_product_attention's fused kernels do not take them as they are.
_HEAD_MULTIPLE = 8


def _refuse(*_: Any) -> Any:
    raise Untraceable(
        "the inference fast path of torch.nn's attention layers is modelled only for self-attention with no mask "
        "and no weights returned; torch.backends.mha.set_fastpath_enabled(False) turns it off"
    )


def _attention(
    x: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    *_: Any,
) -> tuple[Tensor, None]:
    if not (x is key is value) or mask is not None or need_weights or (width // heads) % _HEAD_MULTIPLE:
        _refuse()
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in linear(x, in_weight, in_bias).chunk(3, -1))
    attended = scaled_dot_product_attention(q, k, v)
    return linear(attended.transpose(1, 2).flatten(2), out_weight, out_bias), None


def _encoder_layer(source: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections = rest[:4]
    _use_gelu, norm_first, _eps = rest[4:7]
    first_norm, second_norm = rest[7:9], rest[9:11]
    up_weight, up_bias, *down = rest[11:15]
    mask = rest[15] if len(rest) > 15 else None  # the dispatcher leaves out trailing defaults

    x = layer_norm(source, [width], *first_norm) if norm_first else source
    x = _attention(x, x, x, width, heads, *projections, mask, False)[0].add_(source)
    if not norm_first:
        x = layer_norm(x, [width], *first_norm)
    residual = x
    if norm_first:
        x = layer_norm(x, [width], *second_norm)
    # The activation is fused into the first product, so it has no tensor of its own.
    x = linear(torch.addmm(up_bias, x.flatten(0, -2), up_weight.t()), *down).view(x.shape).add_(residual)
    return x if norm_first else layer_norm(x, [width], *second_norm)


KERNELS: dict[str, Callable[..., Any]] = {
    "_native_multi_head_attention": _attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "_nested_tensor_from_mask_left_aligned": _refuse,
}
