"""The sizes of cuDNN's buffers for recurrent layers.

cuDNN does not document them. They were worked out from what cuDNN 9.19 asked for on an H100, by changing one setting
at a time; scripts/record-traces records such layers. What a part is for is our reading of its size.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ...units import MIB
from ..rounding import round_up
from .allocations import INT32_BYTES


class Cell(NamedTuple):
    gates: int
    states: int
    kept: int
    """How many vectors of the hidden size a layer keeps for backward, for each token."""
    gradients: int
    """How many of those the algorithm for small layers needs for the gates' gradients."""
    small: tuple[int, int]
    """The largest hidden size for that algorithm, forward and backward: cudnn/RNN.cpp, use_rnn_persist_small_h."""


_PLAIN = Cell(gates=1, states=1, kept=1, gradients=1, small=(384, 256))
# In the order of cudnnRNNMode_t.
CELLS = {
    "rnn_relu": _PLAIN,
    "rnn_tanh": _PLAIN,
    "lstm": Cell(gates=4, states=2, kept=5, gradients=4, small=(192, 128)),
    "gru": Cell(gates=3, states=1, kept=6, gradients=6, small=(192, 128)),
}

DROPOUT_STATE_BYTES_PER_MULTIPROCESSOR = 1024 * 48  # a random generator for each thread
_HEADER_BYTES = 256
_BYTES_PER_LAYER = 8 * MIB  # for each direction
_MOST_STEPS_OF_GATES = 256
_STEPS_BETWEEN_LAYERS = 8


@dataclass(frozen=True)
class Buffers:
    """For one call of a stack of layers. Sizes are counted in elements until the end."""

    cell: Cell
    inputs: int
    hidden: int
    projected: int
    depth: int
    directions: int
    steps: int
    batch: int
    tokens: int
    packed: bool
    itemsize: int
    training: bool
    drops: bool

    def reserve_bytes(self) -> int:
        """What each layer keeps, the outputs of all but the last, and dropout's bits for those, padding included."""
        if not self.training:
            return 0
        per_layer = (self.cell.kept + 1) * self.hidden + (self.projected and self.hidden + self.projected)
        kept = self.directions * self.tokens * (self.depth * per_layer - self.hidden)
        bits = self.drops * (self.depth - 1) * self.directions**2 * self.steps * self.batch * self._outputs
        return _HEADER_BYTES + kept * self.itemsize + bits // 8

    def workspace_bytes(self, *, backward: bool = False) -> int:
        """In training, one size serves both passes. But PyTorch may pick another algorithm for backward."""
        is_small = self.hidden <= self.cell.small[backward] and not (self.packed or self.projected or self.itemsize > 4)
        forward_pass, backward_pass = self._small_passes() if is_small else self._standard_passes()
        most = max(forward_pass + self._repacked(), (backward_pass + 2 * self._repacked()) * self.training)
        lengths = 0 if self.packed else 2 * round_up(self.batch * INT32_BYTES, 16)
        return _HEADER_BYTES + lengths + self._stacked * _BYTES_PER_LAYER + (self._matrices() + most) * self.itemsize

    @property
    def _outputs(self) -> int:
        return self.projected or self.hidden

    @property
    def _stacked(self) -> int:
        return self.depth * self.directions

    def _matrices(self) -> int:
        """A copy of the weights, without the biases."""
        inputs = self.inputs + (self.depth - 1) * self.directions * self._outputs
        gates = self.cell.gates * self.hidden * (inputs + self.depth * self._outputs)
        return self.directions * (gates + self.depth * self.projected * self.hidden)

    def _repacked(self) -> int:
        """A padded batch is packed first: its input, its output, and the first and last states."""
        if self.packed:
            return 0
        states = self._stacked * self.batch * (self._outputs + (self.cell.states - 1) * self.hidden)
        return self.tokens * (self.inputs + self.directions * self._outputs) + 2 * states

    def _standard_passes(self) -> tuple[int, int]:
        """What the forward and the backward pass need."""
        gates, step, sequence = self.cell.gates, self.batch * self.hidden, self.tokens * self.hidden
        widest_input = self.tokens * max(self.inputs, self.hidden)
        cell_states = 2 * (self.cell.states - 1)
        if self.directions == 2:
            forward = self._stacked * (gates + cell_states + 2) * step + 2 * (gates + 2) * sequence
            backward = self._stacked * (cell_states + 3) * step + 4 * widest_input + 2 * min(self.depth, 2) * sequence
        else:
            forward = self.depth * (gates + cell_states) * step + gates * min(sequence, _MOST_STEPS_OF_GATES * step)
            forward += self.drops * sequence
            between = sequence if self.depth == 1 else min(sequence, _STEPS_BETWEEN_LAYERS * (self.depth + 1) * step)
            backward = self.depth * (cell_states + 1) * step + widest_input + between
        return forward + bool(self.projected) * self.directions * sequence, backward

    def _small_passes(self) -> tuple[int, int]:
        """The same for CUDNN_RNN_ALGO_PERSIST_STATIC_SMALL_H."""
        gates, sequence = self.cell.gates, self.tokens * self.hidden
        widest_input = self.tokens * max(self.inputs, self.hidden)
        states = self._stacked * (2 * self.cell.states + self.directions - 1) * self.batch * self.hidden
        if self.directions == 2:
            forward = 2 * (3 * gates + 2) * sequence
            backward = (8 + self.cell.gradients + 2 * min(self.depth, 2)) * sequence + 4 * widest_input
        else:
            forward = (5 * gates + self.drops) * sequence
            backward = (8 + self.cell.gradients + min(self.depth, 2)) * sequence + widest_input
        return states + forward, states + backward
