"""A process group whose other ranks do not exist. Each is taken to hold the same values as this one.

PyTorch's own fake group leaves some results unwritten and its futures empty, so that gradients become NaN and DDP
fails. This one fills every result, and allocates what NCCL's group would.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future

BACKEND = "emulated"


def _done(result: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


def _copy(target: Tensor, source: Tensor) -> None:
    if target.data_ptr() != source.data_ptr():  # a collective may work in place
        target.detach().copy_(source.detach())


def _hold_flat_copy(tensors: Sequence[Tensor]) -> Tensor:
    """NCCL works on one buffer, so it makes one for a list (ProcessGroupNCCL.cpp, newLikeFlat)."""
    return tensors[0].new_empty(sum(each.numel() for each in tensors) if tensors[0].is_cuda else 0)


class EmulatedGroup(dist.ProcessGroup):
    """The methods' names and arguments are PyTorch's, whose C++ calls them too."""

    def __init__(self, rank: int, size: int, name: str) -> None:
        super().__init__(rank, size)
        self._name, self._description = name, ""

    # A real group keeps these in its backends, of which this has none.

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _reduce(self, tensor: Tensor, options: Any) -> None:
        """Of equal values, only the sum differs from each."""
        operation = getattr(options, "reduceOp", options)
        if (operation is None or operation == dist.ReduceOp.SUM) and tensor.dtype != torch.bool:
            tensor.detach().mul_(self.size())

    def allreduce(self, tensors: Tensor | list[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        for tensor in tensors:
            self._reduce(tensor, opts)
        return _done(tensors)

    def all_gather_single(self, output: Tensor, own: Tensor, opts: Any = None) -> Any:
        rows, row = output.detach().view(self.size(), own.numel()), own.detach().reshape(1, -1)
        if rows.data_ptr() == row.data_ptr():  # FSDP's input is the first row of its output
            rows = rows[1:]
        rows.copy_(row)
        return _done([output])

    def all_gather_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        for output, own in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, own)
        return _done(outputs)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        for of_ranks, own in zip(outputs, inputs, strict=True):
            _flat = _hold_flat_copy(of_ranks)
            for output in of_ranks:
                _receive(output, own)
        return _done([output for of_ranks in outputs for output in of_ranks])

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> Any:
        _copy(output, whole.detach().reshape(self.size(), -1)[self.rank()].view(output.shape))
        self._reduce(output, opts)
        return _done([output])

    def reduce_scatter_single_coalesced(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        for output, whole in zip(outputs, inputs, strict=True):
            self.reduce_scatter_single(output, whole, opts)
        return _done(outputs)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Any:  # type: ignore[override]
        for output, parts in zip(outputs, inputs, strict=True):
            _flat = _hold_flat_copy(parts)
            _copy(output, parts[self.rank()])
            self._reduce(output, opts)
        return _done(outputs)

    def all_to_all_single(
        self, output: Tensor, whole: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any = None
    ) -> Any:
        """Every rank sends this one the part that it keeps for itself."""
        own = (whole.split(input_sizes) if input_sizes else whole.tensor_split(self.size()))[self.rank()]
        for part in output.split(output_sizes) if output_sizes else output.tensor_split(self.size()):
            _receive(part, own)
        return _done([output])

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Any:
        for output in outputs:
            _receive(output, inputs[self.rank()])
        return _done(outputs)

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        for output in outputs[0] if outputs else ():
            _receive(output, inputs[0])
        return _done(inputs)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> Any:  # type: ignore[override]
        if inputs:
            _copy(outputs[0], inputs[0][self.rank()])
        return _done(outputs)

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Any:  # type: ignore[override]
        return _done(tensors)

    def barrier(self, opts: Any = None) -> Any:
        return _done([])

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        return _done(tensors)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> Any:
        for tensor in tensors:
            tensor.detach().zero_()
        return _done(tensors)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Any:
        return self.recv(tensors, 0, tag)

    reduce = allreduce_coalesced = allreduce  # type: ignore[assignment]
    # Their names before torch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced  # type: ignore[assignment]
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]


def _receive(target: Tensor, own: Tensor) -> None:
    """A peer's part is like this rank's own, or zeros where it has another size."""
    if target.numel() == own.numel():
        _copy(target, own.reshape(target.shape))
    else:
        target.detach().zero_()
