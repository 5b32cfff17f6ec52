"""The task's models and optimizers, as far as they have been seen, and the tensors that they hold."""

import weakref
from collections.abc import Iterable, Iterator
from typing import cast

from torch import Tensor
from torch.nn import Module
from torch.optim.optimizer import Optimizer

from ..protocol.allocations import KIND_OF_COLUMN, Kind
from . import census
from .origin_log import Seen
from .origins import Phase, Place


class Inventory:
    """It keeps nothing alive."""

    def __init__(self) -> None:
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.heads: set[tuple[str, int]] = set()
        """The path and the width of each module that makes logits."""
        self._models: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()  # some have no hash
        self._forwards: dict[int, tuple[weakref.ref[Module], Place]] = {}  # by the module's id

    def forward_of(self, module: Module) -> Place | None:
        """Where the task is while this module runs. None if it is in no known model."""
        known = self._forwards.get(id(module))
        return known[1] if known and known[0]() is module else None

    def add_model(self, model: Module) -> Place:
        """Returns its `forward_of`. A module's path is the one in the outermost model that has been seen to hold it."""
        if place := self.forward_of(model):
            return place
        modules = census.modules(model)
        for path, module in modules:
            self._forwards[id(module)] = weakref.ref(module), Place(Phase.FORWARD, path)
            self._models.pop(id(module), None)
        self._models[id(model)] = model
        self.heads.update(census.heads(modules))
        return self._forwards[id(model)][1]

    def lasting(self, optimizers: list[Optimizer]) -> Iterator[Seen]:
        """The weights, their gradients, and their state in these optimizers."""
        states = [optimizer.state for optimizer in optimizers]

        def with_its_kin(tensor: Tensor, kind: Kind, owner: str | None) -> Iterator[Seen]:
            yield tensor, kind, owner
            if tensor.is_leaf and tensor.requires_grad:
                if tensor.grad is not None:
                    yield tensor.grad, Kind.GRADIENTS, owner
                for each in census.tensors_in([state.get(tensor) for state in states]):
                    yield each, Kind.OPTIMIZER_STATE, owner

        known = set()
        for model in list(self._models.values()):
            for tensor, kind, path in _weights_of(model):
                known.add(id(tensor))
                yield from with_its_kin(tensor, kind, path)
        for optimizer in optimizers:
            for parameter in census.parameters_of(optimizer):
                if id(parameter) not in known:
                    yield from with_its_kin(parameter, Kind.WEIGHTS, None)

    def idle_weights(self, values: Iterable[object]) -> Iterator[Seen]:
        """Of the modules among `values` that have not run: one on its way to the GPU, or an averaged copy of the model.

        Such a module may be a part of a model, so its own paths are not used.
        """
        for value in values:
            # One that is being built or copied has no attributes yet.
            if issubclass(type(value), Module) and id(value) not in self._forwards and "_modules" in vars(value):
                yield from ((tensor, kind, None) for tensor, kind, _ in _weights_of(cast(Module, value)))


def _weights_of(model: Module) -> Iterator[tuple[Tensor, Kind, str]]:
    for path, module in census.modules(model):
        for column, get in census.weights_of(path, module):
            if (tensor := get()) is not None:
                yield tensor, KIND_OF_COLUMN[column], path
