"""Gives each collective of the emulated group the time of a real one, in place of that of the copies that it makes."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...measure.emulated_group import EmulatedGroup
from ..timing.collectives import collective
from ..tracing.streams import DEFAULT_STREAM
from ..tracing.tracer import Tracer

# By the method's name: the position of the argument that holds the whole, and how often that goes round the ring.
_COLLECTIVES = {
    **dict.fromkeys(("allreduce", "allreduce_coalesced"), (0, 2)),
    **dict.fromkeys(("allgather", "all_gather_single", "all_gather_single_coalesced", "_allgather_base"), (0, 1)),
    **dict.fromkeys(("allgather_into_tensor_coalesced", "all_to_all_single", "alltoall", "alltoall_base"), (0, 1)),
    **dict.fromkeys(("broadcast", "reduce", "gather", "send", "recv"), (0, 1)),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced"), (1, 1)),
    **dict.fromkeys(("_reduce_scatter_base", "reduce_scatter_tensor_coalesced", "scatter"), (1, 1)),
}


def install(tracer: Tracer) -> None:
    for name, (position, rounds) in _COLLECTIVES.items():
        setattr(EmulatedGroup, name, _timed(tracer, getattr(EmulatedGroup, name), position, rounds))


def _timed(tracer: Tracer, method: Callable[..., Any], position: int, rounds: int) -> Callable[..., Any]:
    timeline, streams = tracer.timeline, tracer.streams

    @wraps(method)
    def timed(group: EmulatedGroup, *args: Any, **kwargs: Any) -> Any:
        tracer.flush()
        with timeline.left_out():
            done = method(group, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            work = collective(tree_leaves(args[position]), group.size(), rounds)
        # DDP sends a bucket as soon as its last gradient is ready, and waits for it when backward ends.
        is_bucket = streams.current == DEFAULT_STREAM and streams.is_adding_up_gradient()
        (partial(timeline.add_beside, stream=DEFAULT_STREAM) if is_bucket else timeline.add)(work)
        return done

    return timed
