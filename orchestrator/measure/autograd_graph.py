"""Reads autograd's graph without changing it: its nodes, and the tensors that they have saved for backward."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from . import census

Node = Any
_LEAF = torch._C._functions.AccumulateGrad


def nodes_behind(tensors: Iterable[Tensor]) -> list[Node]:
    """All but those of the leaves, which save nothing and may outlive the step."""
    with torch._C.DisableTorchFunction():
        waiting = [_node_of(tensor) for tensor in tensors]
    found: dict[int, Node] = {}
    while waiting:
        node = waiting.pop()
        if node is not None and id(node) not in found and type(node) is not _LEAF:
            found[id(node)] = node
            waiting += [following for following, _ in node.next_functions]
    return list(found.values())


def _node_of(tensor: Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError:  # some views have none once their base is changed, as a chunk of a weight is by an update
        return None


def saved_by(node: Node) -> Iterator[Tensor]:
    """They are not unpacked, since that would make checkpointing compute them again."""
    kind: type = type(node)
    for name in _saving_attributes(kind):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # an earlier backward has freed them
            continue
        for each in saved if isinstance(saved, tuple) else (saved,):
            if isinstance(tensor := each.data, Tensor):
                yield tensor
    if isinstance(node, BackwardCFunction):  # one that is written in Python may keep tensors as attributes
        yield from census.tensors_in(vars(node), depth=2)


@cache
def _saving_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
