"""transformers' fallback for mixtures of experts on older cards: a custom operator that loops over the experts."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ..tracing.fake_device import without_fake_device
from .patching import is_at_least, require, trace_inside, when_imported

_MODULE = "transformers.integrations.moe"


def install() -> None:
    when_imported(_MODULE, _patch)


def _patch() -> None:
    forward = partial(_all_to_one_expert, require(f"{_MODULE}:_grouped_mm_fallback"))
    trace_inside("transformers::grouped_mm_fallback", partial(without_fake_device, forward))
    if is_at_least("transformers", 5, 23):  # before that, the backward pass was plain Python
        backward = require(f"{_MODULE}:_grouped_mm_fallback_bwd")
        trace_inside("transformers::grouped_mm_fallback_backward", partial(without_fake_device, backward))


def _all_to_one_expert(loop: Callable[..., Tensor], tokens: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """The routing is unknown. The experts write their rows into one output, so any routing takes the same memory."""
    return loop(tokens, weights, ends.fill_(len(tokens)))
