"""An operator that has no rule is taken to allocate only its results. Unless that is known to be so, the row warns."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...units import MIB
from . import deterministic
from .allocations import is_dense

_TOO_SMALL_TO_MATTER = MIB

# These make, fill, copy or pick elements in one kernel, or are the gradients of operators that go element by element.
_ONLY_RESULTS = re.compile(
    r"""(new_)?(empty|full|ones|zeros)(_like|_strided|_permuted)? | arange | eye | linspace | logspace | scalar_tensor
    | rand(n|int)?(_like)? | bernoulli | cauchy | exponential | geometric | log_normal | normal | random | uniform
    | fill | zero | copy | _to_copy | \w+_copy | cat | stack | _chunk_cat | constant_pad_nd | flip | tri[lu](_indices)?
    | gather | (_unsafe_)?index | index_(add|fill|select) | scatter(_add)? | take | diag_embed | repeat_interleave
    | (as_strided|diagonal|select|slice)_scatter | (diagonal|select|slice|unfold)_backward
    | all | any | aminmax | histc | bucketize | searchsorted | where | complex | polar | floor_divide | _int_mm
    | (elu|glu|hard\w+|leaky_relu|log_sigmoid|softplus|softshrink|_prelu_kernel)(_forward|_backward)?
    | (huber|mse|nll|smooth_l1)_loss(2d)?_backward | _foreach_\w+ | _fused_(adagrad|adamw?|sgd) | _amp_\w+
    | _is_(all|any)_true | _thnn_fused_lstm_cell_backward_impl""",
    re.VERBOSE,
)
# These slide over images, and first copy one that does not lie densely in memory.
_ONLY_RESULTS_IF_DENSE = re.compile(
    r"""_?(adaptive_)?(avg|max)_pool\w+ | _?upsample_\w+ | (reflection|replication)_pad\w+ | pixel_(un)?shuffle
    | im2col | col2im | grid_sampler_\w+ | \w*(batch|group)_norm\w* | _weight_norm_interface\w*""",
    re.VERBOSE,
)


def warning_for(op: Any, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor | None]) -> str | None:
    if all(tensor is None or tensor.nbytes < _TOO_SMALL_TO_MATTER for tensor in (*inputs, *outputs)):
        return None
    name = name.removesuffix("_")
    if warning := deterministic.get_warning(name):
        return warning
    if torch.Tag.pointwise in op.tags or _ONLY_RESULTS.fullmatch(name):
        return None
    if _ONLY_RESULTS_IF_DENSE.fullmatch(name) and all(map(is_dense, inputs)):
        return None
    return f"no rule says what {name} takes besides its results, so the figures may be too low"
