"""The five kernels of SyncBatchNorm, which only CUDA has (native/cuda/Normalization.cu)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _of_channels(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(x.shape[1], dtype=dtype or torch.promote_types(x.dtype, torch.float32))


def _statistics(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _of_channels(x), _of_channels(x)


def _elementwise(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


def _gradient_sums(_grad: Tensor, x: Tensor, _mean: Tensor, _scale: Tensor, weight: Any, *wanted: bool) -> Any:
    of_input, of_weight, of_bias = wanted
    sums = _statistics(x) if of_input else (None, None)
    return *sums, *(_of_channels(x, weight.dtype) if each else None for each in (of_weight, of_bias))


KERNELS: dict[str, Callable[..., Any]] = {
    "batch_norm_stats": _statistics,
    "batch_norm_gather_stats_with_counts": _statistics,
    "batch_norm_elemt": _elementwise,
    "batch_norm_backward_reduce": _gradient_sums,
    "batch_norm_backward_elemt": lambda _grad, x, *_: _elementwise(x),
}
