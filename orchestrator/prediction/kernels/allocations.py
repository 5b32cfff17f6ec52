"""How a rule says what one CUDA kernel takes from the allocator, and in which order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ...protocol.cards import GpuSpec

FLOAT32_BYTES, INT32_BYTES, INT64_BYTES, POINTER_BYTES = 4, 4, 8, 8

OUTPUT, TEMPORARY, FREE, CACHED_WORKSPACE, CALL_WORKSPACE = range(5)


class Action(NamedTuple):
    """One thing that a kernel asks of the allocator."""

    kind: int  # one of the constants above
    which: int  # the number of the output, of the temporary or of the library
    size: int = 0


class KernelAllocations:
    """A rule describes a kernel by calling these methods in the order in which the kernel allocates.

    Outputs that the rule leaves out are allocated last. Temporaries that it does not free are freed, newest first,
    when the kernel returns.
    """

    def __init__(self, gpu: GpuSpec, outputs: Sequence[torch.Tensor | None]) -> None:
        self.gpu, self.outputs = gpu, outputs
        self.warning: str | None = None
        """Set by a rule that only estimates. It becomes a warning in the row."""
        self._actions: list[Action] = []
        self._allocated_outputs: set[int] = set()
        self._live_temporaries: list[int] = []

    def output(self, *indices: int, size: int | None = None) -> None:
        """Allocate these outputs, or all. `size` is for one whose size on CUDA differs from that on the meta device."""
        for index in indices or range(len(self.outputs)):
            out = self.outputs[index] if index < len(self.outputs) else None
            if out is not None and index not in self._allocated_outputs:
                self._allocated_outputs.add(index)
                self._actions.append(Action(OUTPUT, index, out.untyped_storage().nbytes() if size is None else size))

    def temporary(self, size: int, kind: int = TEMPORARY) -> int:
        """Allocate `size` bytes, and return a number to `free` them by."""
        number = len(self._actions)
        self._live_temporaries.append(number)
        self._actions.append(Action(kind, number, size))
        return number

    def free(self, *temporaries: int) -> None:
        for number in temporaries:
            self._live_temporaries.remove(number)
            self._actions.append(Action(FREE, number))

    def scratch(self, size: int) -> None:
        """A temporary that is freed before anything else is allocated."""
        self.free(self.temporary(size))

    def copy(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> int:
        """A temporary with as many elements as `tensor`."""
        return self.temporary(tensor.numel() * (dtype or tensor.dtype).itemsize)

    def contiguous(self, *tensors: torch.Tensor | None) -> None:
        """The copies that `.contiguous()` makes of these."""
        for tensor in tensors:
            if tensor is not None and not tensor.is_contiguous():
                self.copy(tensor)

    def allocate_cached_workspace(self, library: int, size: int) -> None:
        """Allocate a workspace on the first call to `library` from each thread and stream, and keep it."""
        self._actions.append(Action(CACHED_WORKSPACE, library, size))

    def allocate_call_workspace(self, size: int) -> None:
        """Allocate a library's workspace for one call, and free it."""
        self.free(self.temporary(size, CALL_WORKSPACE))

    def finish(self) -> list[Action]:
        self.output()
        self.free(*reversed(self._live_temporaries))
        return self._actions


def is_channels_last(tensor: torch.Tensor) -> bool:
    return tensor.dim() in (4, 5) and not tensor.is_contiguous() and tensor.movedim(1, -1).is_contiguous()


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether kernels for images take it with no copy."""
    return tensor.is_contiguous() or is_channels_last(tensor)


Rule = Callable[..., None]  # takes a KernelAllocations, and then the operator's own arguments
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Make a function the rule of these aten operators, with all of their overloads."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
