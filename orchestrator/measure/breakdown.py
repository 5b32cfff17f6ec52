"""What the peak is made of.

The peak happens inside an operator, where no Python runs. So the allocator's history is replayed to find that moment,
and tensors are named whenever Python does run, before or after it. A named tensor counts if the very allocation that
it had then was live at the peak.
"""

import weakref
from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch

from ..protocol.allocations import KIND_OF_COLUMN
from ..protocol.columns import BREAKDOWN, Columns
from . import census, sharding
from .meter import History, MemoryMeter
from .origin_log import WINDOW_ALLOCATIONS

TOLERANCE = 0.005
"""How far the peak may lie above the highest moment that was looked into, for the breakdown still to describe it."""


class Label(NamedTuple):
    column: str
    address: int
    size: int
    allocations: int  # how many there had been in this history when the tensor was seen


def breakdown_at_peak(history: History, allocations: int, labels: Iterable[Label]) -> dict[str, int] | None:
    """The bytes of each column at the highest point of the last `allocations` allocations; None if some are lost."""
    births = [i for i, (_, size) in enumerate(history.events) if size > 0]
    if len(births) < allocations:
        return None
    start = births[len(births) - allocations - 1] + 1 if len(births) > allocations else 0
    events = history.events[start:]
    levels = [0, *accumulate(size for _, size in events)]
    peak = levels.index(max(levels))  # the number of events that had happened

    # An allocation is known by its address and its number in this history; -1 stands for any from before it.
    numbers: dict[int, list[int]] = defaultdict(lambda: [-1])
    born, died, count = {}, {}, 0
    for position, (address, size) in enumerate(events):
        if size > 0:
            numbers[address].append(count)
            born[address, count] = position
            count += 1
        else:
            died[address, numbers[address][-1]] = position

    found: dict[tuple[int, int], tuple[str, int]] = {}
    unheld = (Label(column, address, size, allocations) for column, address, size in history.named)
    for label in chain(labels, unheld):
        known = numbers[label.address]
        key = (label.address, known[bisect_left(known, label.allocations) - 1])
        if born.get(key, -1) < peak <= died.get(key, peak):
            size = label.size if key in died else history.blocks.get(label.address, 0)
            found.setdefault(key, (label.column, size))
    sizes = dict.fromkeys(BREAKDOWN, 0)
    for column, size in found.values():
        sizes[column] += size
    return sizes


class Breakdown:
    """Follows the tracked tensors through the untimed work, and keeps the breakdown of the highest peak."""

    def __init__(self, meter: MemoryMeter, checkpoint: Callable[[], object]) -> None:
        self._meter = meter
        self._checkpoint = checkpoint
        # Only weak references: tracking a tensor must not keep it alive.
        self._models: list[weakref.ref[torch.nn.Module]] = []
        self._optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self._weights: list[tuple[str, census.Getter]] = []
        self._buckets = sharding.Buckets()
        self._cache: Callable[[], Any] = lambda: None
        self._hooks = ExitStack()
        self._labels: list[Label] = []
        self._resting_labels: list[Label] | None = None
        self._first = 0
        self._active = False
        self._peak = 0
        self._sizes: Callable[[], dict[str, int] | None] = lambda: None

    @property
    def models(self) -> list[torch.nn.Module]:
        return [model for ref in self._models if (model := ref()) is not None]

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [optimizer for ref in self._optimizers if (optimizer := ref()) is not None]

    def track(self, model: torch.nn.Module | None, optimizer: torch.optim.Optimizer | None) -> None:
        if model is not None and model not in self.models:
            self._models.append(weakref.ref(model))
        self._find_weights()
        self._meter.adopt(tensor for _, tensor in self._living_weights())
        if optimizer is not None and optimizer not in self.optimizers:
            self._optimizers.append(weakref.ref(optimizer))
            # Its first update may have come in a timed step.
            made = chain(census.gradients(census.parameters_of(optimizer)), census.optimizer_state(optimizer))
            self._meter.adopt(tensor for _, tensor in made)

    def follow(self, on: bool) -> None:
        """Start or stop. While stopped it keeps no history, and has a hook only where `allocations` needs one."""
        self._hooks.close()
        on = on and self._meter.has_history
        was_active, self._active = self._active, on and bool(self._models or self._optimizers)
        # The table `allocations` needs these names too, and a prediction makes it of the timed steps as well.
        needs_names = self._active or self._meter.origins.place is not None
        if needs_names and torch.distributed.is_available() and torch.distributed.is_initialized():
            self._hooks.enter_context(sharding.passing_tensors_named(self._name_in_passing))
        if not self._active:
            if was_active:
                self._meter.record(False)
            return
        for optimizer in self.optimizers:
            self._hooks.enter_context(optimizer.register_step_pre_hook(self._before_update))
        for model in self.models:
            # Hook the transformers model itself: a wrapper such as peft's does not call its own `forward` to generate.
            inner = census.transformers_model(model) or model
            self._hooks.callback(_hook_unseen(inner, self._after_forward))
        self._restart(self._census())

    def close_history(self, peak: int | None) -> None:
        """End the current history, whose peak is given (None if it does not count), and begin the next."""
        if not self._active:
            return
        higher = peak is not None and peak > self._peak
        if not higher and self._meter.allocations() == self._first:
            return
        if higher and not self._meter.tensors_at_rest:
            self._find_weights()
        labels = self._census()
        if peak is not None and higher:
            count = self._meter.allocations() - self._first
            work = partial(breakdown_at_peak, allocations=count, labels=self._labels + labels)
            self._peak, self._sizes = peak, self._meter.from_history(work)
        self._restart(labels)

    def missed(self, peak: int) -> bool:
        """Whether the peak is higher than any that was broken down, as when it came in a timed step."""
        return self._sizes() is not None and peak > self._peak * (1 + TOLERANCE)

    def columns(self, peak: int) -> Columns:
        if (sizes := self._sizes()) is None or self.missed(peak):
            return Columns()
        buckets = self._buckets.beside(sizes["gradient_bytes"])
        sizes = sizes | {"communication_bytes": sizes["communication_bytes"] + buckets}
        columns = Columns.of(sizes)
        columns.activation_bytes = peak - sum(sizes.values())  # whatever has no other name
        return columns

    def _restart(self, labels: list[Label]) -> None:
        self._meter.record(True)
        self._first = self._meter.allocations()
        self._labels = _from_the_start(labels)

    def _label(self, named: Iterable[tuple[str, torch.Tensor]]) -> list[Label]:
        count, unit = self._meter.allocations() - self._first, self._meter.granularity
        with self._meter.looking():
            labels = [
                Label(column, address, -(-tensor.untyped_storage().nbytes() // unit) * unit, count)
                for column, whole in named
                if (address := self._meter.address(tensor := sharding.local(whole)))
            ]
        self._meter.remember((label.address, label.column) for label in reversed(labels))  # the first name counts
        return labels

    def _find_weights(self) -> None:
        """Walking the modules is the slow part of a census, so it is done only when the result will be used."""
        with self._meter.looking():
            self._weights = [weight for model in self.models for weight in census.weights(model)]
            self._buckets = sharding.ddp_buckets(self.models) or self._buckets

    def _living_weights(self) -> list[tuple[str, torch.Tensor]]:
        return [(column, tensor) for column, get in self._weights if (tensor := get()) is not None]

    def _census(self) -> list[Label]:
        if self._resting_labels is not None and self._meter.tensors_at_rest:
            return self._resting_labels
        with self._meter.looking():
            labels = self._label(self._named())
        # A tensor at rest is older than every history to come.
        self._resting_labels = _from_the_start(labels) if self._meter.tensors_at_rest else None
        return labels

    def _named(self) -> list[tuple[str, torch.Tensor]]:
        named = self._living_weights()
        named += census.gradients(tensor for _, tensor in list(named) if tensor.is_leaf)
        for optimizer in self.optimizers:
            trained = census.parameters_of(optimizer)
            named += [("other_weights_bytes", parameter) for parameter in trained]
            named += [*census.gradients(trained), *census.optimizer_state(optimizer)]
        named += [("kv_cache_bytes", tensor) for tensor in census.tensors_in(self._cache())]
        return named

    def _name_in_passing(self, named: Iterable[tuple[str, torch.Tensor]]) -> None:
        named = list(named)
        if self._active:
            self._labels += self._label(named)
        self._meter.origins.note((tensor, KIND_OF_COLUMN[column], None) for column, tensor in named)

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._labels += self._label(census.gradients(census.parameters_of(optimizer)))

    def _after_forward(self, module: torch.nn.Module, inputs: Any, output: Any) -> None:
        fields = dict(output) if isinstance(output, dict) else {}
        cache = next((fields[name] for name in census.CACHE_FIELDS if name in fields), None)
        if cache is not None:
            self._name_in_passing(("kv_cache_bytes", tensor) for tensor in census.tensors_in(cache))
            if not isinstance(cache, tuple | list):
                self._cache = weakref.ref(cache)
        self._limit_history()
        self._meter.call_in_replays(self._limit_history)

    def _limit_history(self) -> None:
        if self._active and self._meter.allocations() - self._first > WINDOW_ALLOCATIONS:
            self._checkpoint()


def _hook_unseen(module: torch.nn.Module, hook: Callable[..., None]) -> Callable[[], None]:
    """Add a forward hook that no pickle and no deep copy of the module contains. Returns the way to remove it."""
    handle = module.register_forward_hook(hook)
    hooks = weakref.ref(module._forward_hooks)

    def without_ours(protocol: int) -> tuple[Any, ...]:
        return OrderedDict, ([(key, each) for key, each in (hooks() or {}).items() if each is not hook],)

    def remove() -> None:
        handle.remove()
        getattr(hooks(), "__dict__", {}).pop("__reduce_ex__", None)

    # On the dictionary itself: one that replaced it would be unknown to the handles of the task's own hooks.
    vars(module._forward_hooks)["__reduce_ex__"] = without_ours
    return remove


def _from_the_start(labels: list[Label]) -> list[Label]:
    return [label if not label.allocations else Label(*label[:3], 0) for label in labels]
