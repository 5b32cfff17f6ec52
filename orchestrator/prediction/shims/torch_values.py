"""The places where PyTorch's own Python code reads a value that cannot be known, and what it is told."""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain, repeat
from statistics import NormalDist
from typing import Any

from torch import Tensor

from ..tracing.tracer import Tracer
from .patching import overridden, wrap


def install(tracer: Tracer) -> None:
    wrap("torch.optim._adafactor:_single_tensor_adafactor", partial(_adafactor, tracer))
    wrap("torch.optim._adafactor:_multi_tensor_adafactor", partial(_adafactor, tracer))
    wrap("torch.nn.init:_no_grad_trunc_normal_", partial(_truncated_normal, tracer))


def _adafactor(tracer: Tracer, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """It reads norms to size its step, which changes no shape."""
    with overridden(tracer, "assumed_scalars", repeat(1.0)):
        update(*args, **kwargs)


def _truncated_normal(
    tracer: Tracer,
    sample: Callable[..., Tensor],
    tensor: Tensor,
    mean: float,
    std: float,
    a: float,
    b: float,
    **options: Any,
) -> Tensor:
    """Newer versions draw again while any value is out of bounds. They are told so for the median number of rounds."""
    normal = NormalDist(mean, std or 1.0)
    chance_outside, rounds = 1 - normal.cdf(b) + normal.cdf(a), 0
    if 0 < chance_outside < 1 and tensor.numel():
        rounds = int(math.log(math.log(2) / tensor.numel(), chance_outside))
    with overridden(tracer, "assumed_scalars", chain(repeat(True, rounds), repeat(False))):
        return sample(tensor, mean, std, a, b, **options)
