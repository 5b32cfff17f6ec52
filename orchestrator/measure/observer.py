"""Follows the task through its modules, its backward passes and its updates, and tells the origin log what it sees.

It uses hooks alone. A dispatch mode would see every tensor, but PyTorch allocates differently under one. For the same
reason nothing here holds a tensor for longer than the task does.
"""

import os
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial, wraps
from threading import get_ident
from types import FrameType, ModuleType
from typing import Any, Concatenate
from unittest import mock
from warnings import filterwarnings

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import (
    register_module_forward_hook,
    register_module_forward_pre_hook,
    register_module_parameter_registration_hook,
)
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle
from wrapt import register_post_import_hook

from ..protocol.allocations import Kind
from . import autograd_graph, census, lines, oom
from .inventory import Inventory
from .origin_log import OriginLog, Seen
from .origins import Phase, Place

_OUTSIDE = Place(Phase.OUTSIDE)
# Decoding calls each module once for each token. Watching them all would make a warm-up three times as long.
_MOST_CALLS_WITHOUT_GRADIENTS = 5_000
_CHECKPOINT = "_checkpoint_without_reentrant_generator"
if hasattr(torch.utils.checkpoint, f"{_CHECKPOINT}_impl"):  # from torch 2.14, `checkpoint` calls this one
    _CHECKPOINT += "_impl"


def _harmless[**Arguments](
    look: Callable[Concatenate["Observer", Arguments], None],
) -> Callable[Concatenate["Observer", Arguments], None]:
    """It runs only where the task is being followed. If it fails, the watching ends and the task goes on."""

    @wraps(look)
    def guarded(observer: "Observer", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        if not observer._hooks or not observer._follows_this_thread():
            return
        try:
            look(observer, *args, **kwargs)
        except torch.OutOfMemoryError:  # the task's own: a prediction may allocate an operator's output this late
            raise
        except Exception as error:
            observer._give_up(error)

    return guarded


class Observer:
    def __init__(self, log: OriginLog, checkpoint: Callable[[], object], warn: Callable[[str], None]) -> None:
        self._log, self._checkpoint, self._warn = log, checkpoint, warn
        self._hooks: ExitStack | None = None
        self._has_ended = False
        self._thread = get_ident()  # the task's
        self._places: list[tuple[object, Place]] = []  # those that it is in, each with what will leave it
        self.inventory = Inventory()
        self._node_numbers: list[int] = []  # autograd numbers its nodes as it makes them
        self._node_modules: list[str | None] = []  # the module that made the nodes from each of those numbers on
        self._numbers_are_mixed = False  # each thread counts for itself, and another has made nodes too
        self._output: Callable[[], Tensor | None] = lambda: None
        self._calls_without_gradients = 0
        self._update_after_backward: tuple[object, Place] | None = None
        # For good: a step may end inside another such hook, while PyTorch is going through them.
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)
        register_post_import_hook(self._give_way_to_compiler, "torch._dynamo.eval_frame")
        os.register_at_fork(after_in_child=self._leave_fork_alone)

    def watch(self, on: bool) -> None:
        if on and not self._hooks and not self._has_ended:
            self._hooks = hooks = ExitStack()
            hooks.enter_context(register_module_forward_pre_hook(self._before_forward))
            hooks.enter_context(register_module_forward_hook(self._after_forward, always_call=True))
            hooks.enter_context(register_module_parameter_registration_hook(self._on_new_parameter))
            hooks.enter_context(_wrapped(torch.autograd, "_engine_run_backward", self._run_backward))
            hooks.enter_context(_wrapped(torch.utils.checkpoint, _CHECKPOINT, self._begin_checkpoint))
            self._log.move(_OUTSIDE)
        elif self._hooks and not on:
            self._hooks.close()
            self._hooks = None
            self._places, self._update_after_backward = [], None
            self._log.move(None)

    def begin_step(self) -> None:
        self._calls_without_gradients = 0
        if not _in_backward():
            self._thread = get_ident()

    def track(self, model: Module | None, optimizer: Optimizer | None) -> None:
        if model is not None:
            self.inventory.add_model(model)
        if optimizer is not None:
            self.inventory.optimizers.add(optimizer)

    @_harmless
    def look_around(self, frames: Iterable[FrameType]) -> None:
        """Name what can be reached from the models, the optimizers, and the global variables of running frames.

        Not from their local ones: Python would copy those to be read, and the copy would keep the tensors alive.
        """
        modules = {id(frame.f_globals): frame.f_globals for frame in frames}
        values = [value for variables in modules.values() for value in list(variables.values())]
        self._name_all([value for value in values if issubclass(type(value), Tensor)])
        self._log.note(self.inventory.idle_weights(values))

    def look_at_the_end(self, frames: Iterable[FrameType]) -> None:
        """`look_around`, from the variables of the frames that an error has ended the task in."""
        variables = [variable for frame in frames for variable in frame.f_locals.items()]
        caches = [value for name, value in variables if name in census.CACHE_FIELDS]
        self._log.note((tensor, Kind.KV_CACHE, None) for tensor in census.tensors_in(caches))
        self._name_all(list(census.tensors_in([value for _, value in variables], depth=2)))
        self._log.note(self.inventory.idle_weights(value for _, value in variables))

    def _follows_this_thread(self) -> bool:
        """The task's own, and the one that runs its backward pass on a GPU."""
        return get_ident() == self._thread or (_in_backward() and self._has_begun_backward())

    def _has_begun_backward(self) -> bool:
        return any(place.phase is Phase.BACKWARD for _, place in self._places)

    def _end(self) -> None:
        self._has_ended = True
        self.watch(False)

    def _give_up(self, error: Exception) -> None:
        self._end()
        self._warn(f"what fills the memory was not followed after {oom.describe_whole(error)}")

    def _leave_fork_alone(self) -> None:
        """A data loader's worker would keep the hooks through the timed steps. It must not touch the device."""
        if self._hooks:
            self._hooks.close()
        self._hooks, self._has_ended, self._log.place = None, True, None

    def _name_all(self, tensors: list[Tensor]) -> None:
        tensors += census.tensors_in(self._output())
        self._log.note(self.inventory.lasting(list(self.inventory.optimizers)))
        self._log.note((tensor, None, None) for tensor in tensors)
        self._note_saved(autograd_graph.nodes_behind(tensors))

    def _enter(self, owner: object, place: Place, seen: Iterable[Seen] = ()) -> None:
        self._places.append((owner, place))
        self._move(place, seen)

    def _leave(self, owner: object, seen: Iterable[Seen] = ()) -> None:
        """Also whatever it had entered, and an exception has left."""
        for depth in reversed(range(len(self._places))):
            if self._places[depth][0] == owner:
                del self._places[depth:]
                self._move(self._places[-1][1] if self._places else _OUTSIDE, seen)
                return

    def _move(self, place: Place, seen: Iterable[Seen]) -> None:
        self._log.move(place, seen)
        if get_ident() != self._thread:
            return
        number = torch.autograd._get_sequence_nr()
        if self._node_numbers and number == self._node_numbers[-1]:
            self._node_modules[-1] = place.module
        elif not self._node_numbers or number > self._node_numbers[-1]:
            self._node_numbers.append(number)
            self._node_modules.append(place.module)

    @_harmless
    def _on_new_parameter(self, module: Module, name: str, parameter: Tensor) -> None:
        """If memory runs out while a model is being built, its layers are gone before anything else can see them."""
        if not self._places:
            self._log.note([(parameter, Kind.WEIGHTS, None)])

    @_harmless
    def _before_forward(self, module: Module, inputs: tuple[Any, ...]) -> None:
        if not torch.is_grad_enabled():
            self._calls_without_gradients += 1
            if self._places and self._calls_without_gradients > _MOST_CALLS_WITHOUT_GRADIENTS:
                return
        if torch.jit.is_tracing():
            return
        place = self.inventory.forward_of(module)
        if place is None:
            # Inside a forward pass it is something like a loss that is made on the spot, and no model.
            is_inside = self._places and self._places[-1][1].phase is Phase.FORWARD
            place = self._places[-1][1] if is_inside else self.inventory.add_model(module)
        self._enter(id(module), place, _unnamed(inputs))

    @_harmless
    def _after_forward(self, module: Module, inputs: Any, output: Any) -> None:
        if not self._places or self._places[-1][0] != id(module):
            return
        self._leave(id(module), _unnamed(output))
        if not self._places:
            if (first := next(census.tensors_in(output, depth=1), None)) is not None:
                self._output = weakref.ref(first)
            if self._log.is_full():
                self._checkpoint()

    def _begin_checkpoint(self, begin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._note_checkpointed(args[1] if _CHECKPOINT.endswith("_impl") else args)
        return begin(*args, **kwargs)

    @_harmless
    def _note_checkpointed(self, inputs: tuple[Any, ...]) -> None:
        """A checkpoint keeps its inputs, but not in a node of the graph."""
        if torch.is_grad_enabled():
            self._log.note((tensor, Kind.SAVED, None) for tensor in inputs if isinstance(tensor, Tensor))

    def _run_backward(self, run: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        handles: list[RemovableHandle] = []
        self._before_backward(token := object(), roots, handles)
        try:
            return run(roots, *args, **kwargs)
        finally:
            for handle in handles:  # a retained graph would gain more with each pass
                handle.remove()
            self._after_backward(token)

    @_harmless
    def _before_backward(self, token: object, roots: Any, handles: list[RemovableHandle]) -> None:
        place = Place(Phase.BACKWARD, None, lines.find(lines.running(), in_module=False)[0])
        nodes = autograd_graph.nodes_behind(census.tensors_in(roots, depth=1))
        is_nested = self._has_begun_backward()
        if not is_nested:  # a reentrant checkpoint's graph is of what it has just computed again
            self._note_saved(nodes)
        hooks: dict[str | None, Callable[..., None]] = {}
        for node in nodes:
            index = bisect_right(self._node_numbers, node._sequence_nr()) - 1
            module = None if index < 0 or is_nested or self._numbers_are_mixed else self._node_modules[index]
            if module not in hooks:
                hooks[module] = partial(self._before_node, place._replace(module=module))
            handles.append(node.register_prehook(hooks[module]))
        self._enter(token, place)

    @_harmless
    def _after_backward(self, token: object) -> None:
        self._leave(token)
        if self._update_after_backward and not self._places:
            self._enter(*self._update_after_backward)

    @_harmless
    def _before_node(self, place: Place, gradients: tuple[Tensor | None, ...]) -> None:
        if torch.is_grad_enabled() and get_ident() != self._thread:  # with `create_graph`
            self._numbers_are_mixed = True
        if self._places:
            self._places[-1] = self._places[-1][0], place
            self._log.move(place, [(each, None, None) for each in gradients if each is not None])

    def _note_saved(self, nodes: list[autograd_graph.Node]) -> None:
        self._log.note((tensor, Kind.SAVED, None) for node in nodes for tensor in autograd_graph.saved_by(node))

    @_harmless
    def _before_update(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.inventory.optimizers.add(optimizer)
        self._leave(id(optimizer))
        update = id(optimizer), Place(Phase.UPDATE)
        if any(map(callable, (*args[1:], *kwargs.values()))):  # a closure, which runs forward and backward first
            self._update_after_backward = update
        else:
            self._enter(*update)

    @_harmless
    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        self._update_after_backward = None
        self._leave(id(optimizer))
        # The gradients may be gone by the step's end.
        if self._has_begun_backward():  # each parameter has its own optimizer, so the models are not walked for each
            parameters = census.parameters_of(optimizer)
            self._log.note((each.grad, Kind.GRADIENTS, None) for each in parameters if each.grad is not None)
        else:
            self._log.note(self.inventory.lasting([optimizer]))

    def _give_way_to_compiler(self, eval_frame: ModuleType) -> None:
        """torch.compile would trace the hooks, and compile again, in a timed step, once they are gone."""
        choose = eval_frame._callback_from_stance
        filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")

        def stop_and_choose(callback: Any) -> Any:
            if callback and not self._has_ended:
                self._end()
            return choose(callback)

        eval_frame._callback_from_stance = stop_and_choose  # type: ignore[attr-defined]


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _unnamed(thing: Any) -> list[Seen]:
    return [(tensor, None, None) for tensor in census.tensors_in(thing, depth=1)]


def _wrapped(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> Any:
    """A context in which calls of the module's function go to `wrapper(original, *args, **kwargs)`."""
    return mock.patch.object(module, name, partial(wrapper, getattr(module, name)))
