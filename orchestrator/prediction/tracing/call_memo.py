"""Answers a repeated call of a pure function with what it did before, so that it need not go through the dispatcher.

The way from Python through C++ and back to the tracer costs more than all that the tracer then does. A call is answered
so only if autograd and autocast have no part in it, and if it just made new tensors whose values are unknown.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ...protocol.allocations import Kind
from ..allocator.ledger import LogSpan, spelt_out
from ..kernels.allocations import CALL_WORKSPACE, FREE, OUTPUT, TEMPORARY, Action
from ..timing.timeline import Entry
from .operators import Output, signature
from .storage import GPU, StorageRecord, record_of
from .tracer import Tracer


class _Outcome(NamedTuple):
    outputs: list[Output]
    is_tuple: bool
    actions: list[Action]
    work: list[Entry]


class CallMemo:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._ledger = tracer, tracer.ledger
        self._outcomes: dict[object, _Outcome | None] = {}  # None for a call that must always run
        self.enabled = True

    def clear(self) -> None:
        self._outcomes.clear()

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any] | None = None) -> Any:
        """What `function` does must follow from its arguments alone. It must not see the fake device."""
        tracer = self._tracer
        kwargs = kwargs or {}
        has_grad = torch.is_grad_enabled()
        if (
            (has_grad and getattr(args and args[0], "requires_grad", False))  # the usual case in training
            or not self.enabled
            or tracer.kernels is not None
            or tracer.streams.has_switched  # each stream has its own workspaces
            or torch.is_autocast_enabled()
            or forward_ad._current_level >= 0
        ):
            return function(*args, **kwargs)
        tensors: list[Tensor] = []
        records: list[StorageRecord | None] = []
        parts = [function, tracer.caller, tracer.in_backward, tracer.requested_place]
        parts += (torch.get_default_dtype(), torch.is_inference_mode_enabled())
        signature(args, parts, tensors, records)
        if kwargs:
            parts += kwargs
            signature(kwargs.values(), parts, tensors, records)
        # The result is unknown, as it was before, if the first tensor is.
        is_unknown = records and records[0] and not records[0].value
        needs_grad = [tensor.requires_grad for tensor in tensors]
        if not is_unknown or (has_grad and True in needs_grad):
            return function(*args, **kwargs)
        parts += needs_grad  # even with autograd off, `matmul` goes by these

        if outcome := self._outcomes.get(key := tuple(parts)):
            tracer.flush()
            with torch._C._DisableTorchDispatch():
                results = [output.make() for output in outcome.outputs]
            tracer.timeline.log += outcome.work
            tracer.allocate(outcome.actions, results, GPU)
            return tuple(results) if outcome.is_tuple else results[0]
        if key in self._outcomes or self._ledger.withheld is not None:
            return function(*args, **kwargs)

        tracer.flush()
        start, workspaces, irregular = self._ledger.position(), len(tracer.workspaces), tracer.irregular_calls
        issued = len(tracer.timeline.log)
        made = function(*args, **kwargs)
        tracer.flush()
        if len(tracer.workspaces) == workspaces:  # or else the next such call shows what all later ones do
            self._outcomes[key] = self._outcome_of(made, start, issued) if tracer.irregular_calls == irregular else None
        return made

    def _outcome_of(self, made: Any, start: int, issued: int) -> _Outcome | None:
        """None unless the call freed only its own temporaries, and left only its results."""
        results = made if type(made) is tuple else (made,)
        entries = spelt_out(self._ledger.log[start:])
        span = LogSpan(entries)
        numbers = {_own_allocation(result): number for number, result in enumerate(results)}
        if span.freed_older or numbers.keys() != span.survivors.keys() or len(numbers) != len(results):
            return None
        actions = [
            Action(OUTPUT, numbers[allocation_id], size)
            if allocation_id in numbers
            else Action(self._get_temporary_kind(allocation_id) if size > 0 else FREE, allocation_id, size)
            for allocation_id, size in entries
        ]
        outputs = [Output(tuple(x.shape), x.stride(), x.dtype) for x in results]
        return _Outcome(outputs, type(made) is tuple, actions, self._tracer.timeline.log[issued:])

    def _get_temporary_kind(self, allocation_id: int) -> int:
        return CALL_WORKSPACE if self._ledger.origins[allocation_id].kind is Kind.WORKSPACE else TEMPORARY


def _own_allocation(result: Any) -> int:
    """The allocation id of a plain tensor that is all of its storage and has unknown values; 0 for anything else."""
    if type(result) is not Tensor or result._is_view() or result.requires_grad or not (record := record_of(result)):
        return 0
    fills_storage = not result.storage_offset() and result.nbytes == result.untyped_storage().nbytes() == record.size
    return record.allocation_id if fills_storage and not record.value else 0
