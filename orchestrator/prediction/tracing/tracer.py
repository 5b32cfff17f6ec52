"""Runs operators on the meta device, and tells the ledger what a GPU would allocate and free for them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ...protocol.allocations import Kind
from ..allocator.ledger import Ledger
from ..errors import Untraceable
from ..kernels.allocations import CALL_WORKSPACE, FREE, OUTPUT, TEMPORARY, Action
from ..kernels.traced_gpu import TracedGpu
from ..timing.timeline import Timeline
from ..timing.work import AUTOGRAD, AUTOGRAD_WITH_HOOKS, transfer
from . import host_random, unknown_shapes, values
from .made_up import FOLLOWED, MadeUpValues, are_the_same
from .operators import Argument, OpEffect, Operator, Output, analyse_call, signature
from .pass_rule import TracedKernel
from .storage import GPU, HOST, META, StorageRecord, attach, record_of
from .streams import Streams
from .value_tracking import UnknownValue, evaluate, known, track_outputs, track_writes

aten = torch.ops.aten

ENGINE = "the autograd engine"
# These add a bias or a mask in place, except under a dispatch mode.
_ADDING_IN_PLACE = (functional.linear, functional.scaled_dot_product_attention, functional.multi_head_attention_forward)
# Metrics count classes with these. Their results are small, whatever the values are.
_COUNTING = {"bincount", "_unique", "_unique2", "unique_dim", "unique_consecutive"}
_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks


class Tracer(TorchDispatchMode):
    def __init__(self, gpu: TracedGpu, ledger: Ledger, timeline: Timeline, warn: Callable[[str], None]) -> None:
        super().__init__()
        self.gpu, self.ledger, self.timeline, self.warn = gpu, ledger, timeline, warn
        self.requested_place: str | None = None
        """Where the running call asked for its result. Whichever place that is, C++ is told the meta device."""
        self.caller: Any = None
        """The torch function that Python called, or ENGINE."""
        self.in_backward = False
        self.streams = Streams(ledger, timeline)
        self.may_catch_oom = True
        """False if the task is known to end at its first out-of-memory error."""
        self.made_up = MadeUpValues()
        self.assumed_scalars: Iterator[float] | None = None
        """While a shim sets this, reading an unknown scalar gives the next of these, and the row is not warned."""
        self.kernels: list[TracedKernel] | None = None
        """While this is a list, each call of an operator that has a rule is added to it."""
        self.workspaces: dict[tuple[int, bool, int], int] = {}
        """Allocation ids, by the library, by whether it is on the thread of backward, and by the stream."""
        self.irregular_calls = 0
        """How many calls have done more than make new traced tensors: written to one, read one, or run untraced."""
        self.draws = 0
        """How many calls have drawn random numbers that the task can read."""
        self.fills: dict[int, int] = {}
        """Where in the timeline an allocation was made by `zeros` or its kin, as an optimizer's state is."""
        self._autograd_work = timeline.number(AUTOGRAD), timeline.number(AUTOGRAD_WITH_HOOKS)
        self._operators: dict[int, Operator] = {}  # by the id of PyTorch's object, which is slow to hash
        self._effects: dict[Any, tuple[OpEffect, str]] = {}  # with the place of the outputs
        self._maybe_in_place: tuple[StorageRecord, int] | None = None
        """The last operator's output and its first input's allocation id, if `flush` must decide whether they share."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would wrap each dispatch in `torch._dynamo.disable`

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass with kernels of its own, whose operators come back here
        if self._maybe_in_place or self.streams.has_switched:
            self.flush()
        operator = self._operators.get(id(func)) or self._operators.setdefault(id(func), Operator(func))
        with torch._C.DisableTorchFunction():
            if operator.allocates_nothing:
                return func(*args, **(kwargs or {}))
            return self._dispatch(operator, args, kwargs or {})

    def flush(self) -> None:
        """Bring the ledger up to date."""
        if self._maybe_in_place:
            (output, input_id), self._maybe_in_place = self._maybe_in_place, None
            if input_id in self.ledger.dead:  # nothing else held the input, so a real run writes into it
                self.ledger.dead.remove(input_id)
                output.allocation_id = input_id
            else:
                output.allocation_id = self.ledger.allocate(output.size)
        if self.ledger.dead:
            self.ledger.free_dead()
        if self.in_backward and self.streams.has_switched:
            self.streams.follow_backward()

    def settle_output(self) -> None:
        """See that the last operator's output has its block."""
        if self._maybe_in_place:
            self.flush()

    def clear_effect_cache(self) -> None:
        """Discard the cached allocations of operators, after a change to a setting that kernel rules read."""
        self._effects.clear()

    def free_workspaces(self) -> None:
        self.flush()
        while self.workspaces:
            self.ledger.free(self.workspaces.popitem()[1])

    def _dispatch(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """A model repeats a few calls thousands of times, so the effect of each is worked out once."""
        tensors: list[Tensor] = []
        records: list[StorageRecord | None] = []
        parts = [operator, torch.get_default_dtype(), self.requested_place]
        signature(args, parts, tensors, records)
        if kwargs:
            parts += kwargs
            signature(kwargs.values(), parts, tensors, records)
        if cached := self._effects.get(key := tuple(parts)):
            if self.ledger.dead:
                self.ledger.free_dead()
            return self._perform(operator, args, kwargs, tensors, records, *cached)

        place = self._place(kwargs.get("device"), tensors, records)
        self.irregular_calls += place != GPU or operator.needs_values or bool(operator.written)
        if place is None:
            return self._run_untraced(operator, args, kwargs, any(records))
        if operator.custom:
            raise Untraceable(f"{operator.op} is a custom kernel, whose own allocations cannot be seen")
        if (place == HOST or operator.name == "copy_") and operator.written and not tensors[0].is_meta:
            return self.made_up.evaluate(operator.op, args, kwargs)  # a real tensor must be given real numbers
        self.ledger.free_dead()
        if operator.needs_values and (made := self._run_on_values(operator, args, kwargs, place)) is not NotImplemented:
            return made
        may_resize = operator.reshapes or "out" in kwargs
        if may_resize:
            operator.op(*args, **kwargs)
            self._reallocate_grown(tensors)
            if operator.reshapes:
                return args[0]
        if place == GPU:
            effect = analyse_call(operator, args, kwargs, tensors, self.gpu, self.timeline)
        else:  # the meta device's kernels take no real tensors
            meta_args, meta_kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
            effect = analyse_call(operator, meta_args, meta_kwargs, tensors, None, self.timeline)
        if operator.name in ("copy_", "_to_copy") and _crosses_the_bus(place, records):
            effect = effect._replace(work=self.timeline.number(transfer(tensors[0])))
        if not may_resize:
            self._effects[key] = effect, place
        if effect.warning:
            self.warn(effect.warning)
        return self._perform(operator, args, kwargs, tensors, records, effect, place)

    def _perform(
        self,
        operator: Operator,
        args: Any,
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        records: list[StorageRecord | None],
        effect: OpEffect,
        place: str,
    ) -> Any:
        """Make a call's results, allocate for them, and follow their values."""
        ledger = self.ledger
        if self.in_backward or torch.is_grad_enabled():
            self.timeline.log.append(self._autograd_work[_saved_tensors_hooks(False) is not None])
        self.timeline.log.append(effect.work)
        if effect.only_output:
            results = [effect.only_output.make()]
        else:
            results = [
                each.make() if type(each) is Output else tensors[each] if type(each) is Argument else each
                for each in effect.results
            ]

        if (
            operator.has_in_place_twin
            and (self.caller is ENGINE or self.caller in _ADDING_IN_PLACE)
            and place == GPU
            and self._may_be_in_place(args[0], records[0], results[0])
        ):
            assert records[0]
            self.allocate([action for action in effect.actions if action.kind != OUTPUT], results, place)
            output = attach(results[0], StorageRecord(GPU, records[0].size, 0, ledger.dead))
            self._maybe_in_place = (output, records[0].allocation_id)
        elif effect.kernel and self.kernels is not None:
            start = ledger.position()
            self.allocate(effect.actions, results, place)
            made = (
                record_of(out) if type(each) is Output else None
                for each, out in zip(effect.results, results, strict=True)
            )
            ids = [record.allocation_id if record else 0 for record in made]
            self.kernels.append(TracedKernel(effect.kernel, start, ledger.position(), ids))
        elif effect.only_output:
            size = effect.actions[0].size
            self._attach_block(results[0], size, place)
        else:
            self.allocate(effect.actions, results, place)

        if (operator.ignores_first or not tensors) and results and (filled := record_of(results[0])):
            self.fills[filled.allocation_id] = len(self.timeline.log) - 1
        if operator.random and operator.knowable:
            self.draws += 1
        if operator.written:
            self.irregular_calls += 1
            truth = self.made_up.connected(operator.name.removesuffix("_"), args)
            track_writes(operator, args, kwargs)
            if truth is not None and (record := records[0]) and not record.value and record.size == args[0].nbytes:
                record.made_up = truth
        elif operator.knowable and (operator.ignores_first or not (records and records[0] and not records[0].value)):
            track_outputs(operator, args, kwargs, records, effect, results)
        if effect.is_truth_or_scalar and operator.name in FOLLOWED:
            self.irregular_calls += 1
            self.made_up.follow(operator.name, args, results[0])
        return effect.container(results) if effect.container else results[0]

    def _place(
        self, device: torch.device | None, tensors: list[Tensor], records: list[StorageRecord | None]
    ) -> str | None:
        """Where a call's outputs are: GPU or HOST. None if they are real CPU tensors, or on the task's own META."""
        if device is not None:
            if device.type != "meta":
                return None
            if self.requested_place:
                return None if self.requested_place == META else self.requested_place
        place = None
        for record in records:
            if record:
                if record.place == GPU:
                    return GPU
                place = HOST
        if place is None and device is not None and not any(tensor.is_meta for tensor in tensors):
            return GPU  # C++ makes a tensor on the device of one that it holds
        return place

    def _run_untraced(self, operator: Operator, args: Any, kwargs: dict[str, Any], has_traced_input: bool) -> Any:
        if operator.random and not (args and getattr(args[0], "is_meta", False)):
            self.draws += 1
            host_random.catch_up()
        device = kwargs.get("device")
        if device is not None and device.type == "cuda":
            raise Untraceable(f"{operator.op} reaches CUDA by a way that the tracer does not cover, such as a thread")
        if has_traced_input and operator.name == "_to_copy" and device is not None and device.type == "cpu":
            return operator.op(self.made_up.tensor(args[0]), **kwargs)
        return operator.op(*args, **kwargs)

    def allocate(self, actions: list[Action], results: list[Any], place: str) -> None:
        ledger = self.ledger
        temporaries: dict[int, int] = {}
        try:
            for kind, which, size in actions:
                if kind == OUTPUT:
                    self._attach_block(results[which], size, place)
                elif kind == TEMPORARY:
                    temporaries[which] = ledger.allocate(size)
                elif kind == FREE:
                    ledger.free(temporaries.pop(which))
                elif kind == CALL_WORKSPACE:
                    temporaries[which] = self._allocate_workspace(size)
                else:
                    self._ensure_cached_workspace(which, size)
        finally:
            ledger.dead += temporaries.values()  # any are left only if memory ran out

    def _allocate_workspace(self, size: int) -> int:
        if allocation_id := self.ledger.allocate(size):
            self.ledger.origins[allocation_id].kind = Kind.WORKSPACE
        return allocation_id

    def _ensure_cached_workspace(self, library: int, size: int) -> None:
        """Allocate the current thread's and stream's workspace, or replace it if it is smaller than `size`."""
        key = (library, self.in_backward, self.streams.current)
        old_id = self.workspaces.get(key, 0)
        if size > (self.ledger.origins[old_id].size if old_id else 0):
            self.workspaces[key] = self._allocate_workspace(size)
            self.ledger.free(old_id)

    def _attach_block(self, tensor: Tensor, size: int, place: str) -> StorageRecord:
        ledger = self.ledger
        if allocation_id := ledger.allocate(size) if place == GPU else 0:
            origin = ledger.origins[allocation_id]
            origin.shape, origin.dtype = tensor.shape, tensor.dtype
        return attach(tensor, StorageRecord(place, size, allocation_id, ledger.dead))

    def _may_be_in_place(self, first: Tensor, record: StorageRecord | None, out: Tensor) -> bool:
        """Whether a real run would write the result into `first`, provided that nothing else holds it."""
        if not (record and record.allocation_id and first.shape == out.shape and first.dtype == out.dtype):
            return False
        if record.size != out.untyped_storage().nbytes():
            return False
        return self.caller is not ENGINE or not first._is_view()

    def _reallocate_grown(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if (record := record_of(tensor)) and (size := tensor.untyped_storage().nbytes()) > record.size:
                self.reallocate(record, size)

    def reallocate(self, record: StorageRecord, size: int) -> None:
        """A storage that is resized gets a new block, and then gives up its old one."""
        old_id = record.allocation_id
        record.allocation_id = self.ledger.allocate(size) if record.place == GPU else 0
        record.size, record.value, record.made_up = size, None, None
        self.ledger.free(old_id)

    def _run_on_values(self, operator: Operator, args: Any, kwargs: dict[str, Any], place: str) -> Any:
        """Run an operator whose result, or its shape, may depend on values; NotImplemented if this call's does not."""
        if place == GPU and operator.name != "index":
            self.streams.synchronize()
        if operator.name == "masked_select":
            x, mask = torch.broadcast_tensors(*args)
            return self._run_on_values(Operator(aten.index.Tensor), (x, [mask]), {}, place)
        if operator.name == "index":  # only its masks must be known, which become indices as they do in PyTorch
            if not any(index is not None and index.dtype == torch.bool for index in args[1]):
                return NotImplemented
            indices: list[Tensor | None] = []
            for index in args[1]:
                if index is None or index.dtype != torch.bool:
                    indices.append(index)
                    continue
                if index.is_meta and not known(index):
                    if place == GPU:
                        raise unknown_shapes.refusal("a boolean mask")
                    self.made_up.note(is_integer=True)
                indices += self._from_host(self.made_up.tensor(index).nonzero(), place).unbind(1)
            return self._dispatch(operator, (args[0], indices), {})
        if operator.name == "_ctc_loss":  # only its lengths must be known, which PyTorch reads into lists too
            if not isinstance(args[2], Tensor):
                return NotImplemented
            if any(each.is_meta and not known(each) for each in args[2:4]):
                raise unknown_shapes.refusal("the lengths of a CTC loss")
            lengths = [self.made_up.tensor(each).flatten().tolist() for each in args[2:4]]
            return self._dispatch(Operator(aten._ctc_loss.default), (*args[:2], *lengths, *args[4:]), kwargs)
        if kwargs.get("output_size") is not None:  # repeat_interleave was told its result's size
            return NotImplemented
        try:
            made = evaluate(operator, args, kwargs)
        except UnknownValue:
            pass
        else:
            return tree_map_only(Tensor, lambda each: self._from_host(each, place), made)
        return self._run_on_made_up(operator, args, kwargs, place)

    def _run_on_made_up(self, operator: Operator, args: Any, kwargs: dict[str, Any], place: str) -> Any:
        if operator.name == "_local_scalar_dense":
            if self.assumed_scalars:
                return next(self.assumed_scalars)
            number = self.made_up.number(args[0])
            if type(number) is int and self.caller not in unknown_shapes.READING_INTEGERS:
                raise unknown_shapes.refusal(getattr(self.caller, "__name__", self.caller))
            if self.caller is Tensor.__int__:
                self.made_up.note(is_integer=True)
            return number
        if operator.name in ("equal", "allclose"):  # a check that two ways agree passes; tied weights are equal
            self.made_up.note()
            return operator.name == "allclose" or are_the_same(*args[:2])
        if place == GPU and operator.name not in _COUNTING:
            raise unknown_shapes.refusal(operator.name)
        self.made_up.note(is_integer=True)
        made = self.made_up.evaluate(operator.op, args, kwargs)
        return tree_map_only(Tensor, lambda each: self._from_host(each, place, is_made_up=True), made)

    def _from_host(self, tensor: Tensor, place: str, is_made_up: bool = False) -> Tensor:
        """A new traced tensor with the values of a real one."""
        value = values.of_host(tensor.contiguous()).value
        out = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        size = value.size = out.untyped_storage().nbytes()
        record = self._attach_block(out, size, place)
        if not is_made_up:
            record.value = value
        elif tensor.numel():
            record.made_up = tensor.max().item()
        return out


def _crosses_the_bus(place: str, records: list[StorageRecord | None]) -> bool:
    return len({place == GPU, *(bool(record and record.place == GPU) for record in records)}) > 1


def _on_meta(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else torch.empty_like(tensor, device="meta")
