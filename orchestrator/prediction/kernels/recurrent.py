"""Recurrent layers as cuDNN runs them, and recurrent cells as CUDA's fused kernels do.

What is allocated, and in which order, follows native/cudnn/RNN.cpp and native/cuda/RNN.cu. The sizes of cuDNN's own
buffers are in recurrent_buffers.py. shims/torch_recurrent.py installs this.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import Untraceable
from .recurrent_buffers import CELLS, DROPOUT_STATE_BYTES_PER_MULTIPROCESSOR, Buffers
from .traced_gpu import TracedGpu

aten = torch.ops.aten


class _Layers(NamedTuple):
    """The arguments of `_cudnn_rnn` that are not tensors."""

    mode: int
    hidden: int
    projected: int
    depth: int
    batch_first: bool
    dropout: float
    training: bool
    bidirectional: bool
    batch_sizes: Sequence[int]

    def buffers(self, x: Tensor) -> Buffers:
        """`x` is packed, or has its time first."""
        steps, batch = (len(self.batch_sizes), self.batch_sizes[0]) if self.batch_sizes else x.shape[:2]
        return Buffers(
            cell=[*CELLS.values()][self.mode],
            inputs=x.shape[-1],
            hidden=self.hidden,
            projected=self.projected,
            depth=self.depth,
            directions=1 + self.bidirectional,
            steps=steps,
            batch=batch,
            tokens=x.shape[:-1].numel(),
            packed=bool(self.batch_sizes),
            itemsize=x.itemsize,
            training=self.training,
            drops=self.training and self.dropout > 0 and self.depth > 1,
        )

    def time_first(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1) if self.batch_first else x


class DropoutState:
    """cuDNN's random generators, which the first layer to use dropout allocates for good: get_dropout_state."""

    def __init__(self, gpu: TracedGpu) -> None:
        self._gpu = gpu
        self._state: Tensor | None = None

    def make(self, like: Tensor) -> None:
        if self._state is None:
            like.new_empty((), dtype=torch.int64)  # its seed
            size = self._gpu.ask(lambda gpu: gpu.multiprocessors) * DROPOUT_STATE_BYTES_PER_MULTIPROCESSOR
            self._state = _bytes(like, size)


def _bytes(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.uint8)


def padded(cell: str, generators: DropoutState, x: Tensor, state: Any, weights: list[Tensor], *rest: Any) -> Any:
    _has_biases, *settings, batch_first = rest
    return _run(cell, generators, x, state, weights, batch_first, [], *settings)


def packed(cell: str, generators: DropoutState, x: Tensor, sizes: Tensor, state: Any, *rest: Any) -> Any:
    weights, _has_biases, *settings = rest
    return _run(cell, generators, x, state, weights, False, sizes.tolist(), *settings)


def _run(cell: str, generators: DropoutState, x: Tensor, state: Any, weights: list[Tensor], *rest: Any) -> Any:
    if not torch.backends.cudnn.enabled:
        raise Untraceable("a recurrent layer is modelled only with cuDNN, which the task has switched off")
    batch_first, sizes, depth, dropout, training, bidirectional = rest
    h, c = state if cell == "lstm" else (state, None)
    hidden = (h if c is None else c).shape[-1]
    projected = h.shape[-1] if h.shape[-1] != hidden else 0
    layers = _Layers(
        [*CELLS].index(cell), hidden, projected, depth, batch_first, dropout, training, bidirectional, sizes
    )
    buffer = _shared_buffer(weights)
    if training and dropout > 0:
        generators.make(x)
    if torch.is_autocast_enabled("cuda") and x.dtype != torch.float64:  # cudnn/AutocastRNN.cpp: always to float16
        x, h, c = x.half(), h.half(), c if c is None else c.half()
        weights, buffer = [weight.half() for weight in weights], None
    with torch.autocast("cuda", enabled=False):
        per_layer = len(weights) // (depth * (1 + bidirectional))
        outputs = aten._cudnn_rnn(x, weights, per_layer, buffer, h, c, *layers, None)
    return outputs[: 2 if c is None else 3]


def _shared_buffer(weights: list[Tensor]) -> Tensor | None:
    """The buffer that `flatten_parameters` has put the weights in, if it has."""
    first, count = weights[0].detach(), sum(weight.numel() for weight in weights)
    is_shared = all(weight.untyped_storage() is first.untyped_storage() for weight in weights)
    return first.as_strided((count,), (1,), 0) if is_shared else None


def parts_of_new_buffer(weights: Sequence[Tensor]) -> list[Tensor]:
    """Tensors like these, side by side in one storage."""
    sizes = [weight.numel() for weight in weights]
    parts = weights[0].new_empty(sum(sizes)).split(sizes)
    return [part.view(weight.shape).detach() for part, weight in zip(parts, weights, strict=True)]


def _forward(x: Tensor, weights: list[Tensor], _: int, buffer: Tensor | None, h: Tensor, c: Any, *rest: Any) -> Any:
    layers = _Layers(*rest[:-1])
    x = layers.time_first(x).contiguous()
    out = x.new_empty((*x.shape[:-1], h.shape[-1] * (1 + layers.bidirectional)))
    last_h, last_c = h.new_empty(h.shape), h.new_empty(0 if c is None else c.shape)
    if buffer is None:
        buffer = x.new_empty(sum(weight.numel() for weight in weights))
    sizes = layers.buffers(x)
    _workspace = _bytes(x, sizes.workspace_bytes())
    return layers.time_first(out), last_h, last_c, _bytes(x, sizes.reserve_bytes()), buffer


def _backward(x: Tensor, weights: list[Tensor], _: int, _buffer: Tensor, h: Tensor, c: Any, *rest: Any) -> Any:
    out, *given = rest[:4]
    layers, wanted = _Layers(*rest[4:-3]), rest[-1]
    grads = [
        like.new_zeros(like.shape) if grad is None and like is not None else grad
        for grad, like in zip(given, (out, h, c), strict=True)
    ]
    x = layers.time_first(x)
    workspace = layers.buffers(x).workspace_bytes(backward=True)
    held = [x.contiguous(), layers.time_first(grads[0]).contiguous()]
    of_x, of_h, of_c = x.new_empty(x.shape), h.new_empty(h.shape), c if c is None else c.new_empty(c.shape)
    held.append(_bytes(x, workspace))
    held.clear()
    of_weights = []
    if wanted[-1]:
        held.append(x.contiguous())
        of_weights = parts_of_new_buffer(weights)
        held.append(_bytes(x, workspace))
    return layers.time_first(of_x), of_h, of_c, of_weights


def _lstm_cell(x: Tensor, state: list[Tensor], w_input: Tensor, w_hidden: Tensor, *biases: Tensor | None) -> Any:
    return aten._thnn_fused_lstm_cell(x @ w_input.t(), state[0] @ w_hidden.t(), state[1], *biases)[:2]


def _gru_cell(x: Tensor, h: Tensor, w_input: Tensor, w_hidden: Tensor, *biases: Tensor | None) -> Any:
    return aten._thnn_fused_gru_cell(x @ w_input.t(), h @ w_hidden.t(), h, *biases)[0]


def _fused_lstm(input_gates: Tensor, hidden_gates: Tensor, c: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """PyTorch's own meta kernel fails for a cell with no bias."""
    kept = input_gates.new_empty(input_gates.shape)
    return c.new_empty(c.shape), c.new_empty(c.shape), kept


_GRU_KEPT = 5  # RNN.cu, GRU_WORKSPACE_MULTIPLIER


def _fused_gru(input_gates: Tensor, hidden_gates: Tensor, h: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    kept = h.new_empty((len(h), h.shape[1] * _GRU_KEPT))
    return h.new_empty(h.shape), kept


def _fused_gru_backward(grad: Tensor, kept: Tensor, has_bias: bool) -> Any:
    of_gates = [kept.new_empty((len(kept), grad.shape[1] * CELLS["gru"].gates)) for _ in range(2)]
    return *of_gates, grad.new_empty(grad.shape), *(each.sum(0) if has_bias else None for each in of_gates)


# By aten operator: what runs in its place before autograd sees it, and what runs as its kernel.
DECOMPOSITIONS: dict[str, Callable[..., Any]] = {"lstm_cell": _lstm_cell, "gru_cell": _gru_cell}
KERNELS: dict[str, Callable[..., Any]] = {
    "_cudnn_rnn": _forward,
    "_cudnn_rnn_backward": _backward,
    "_thnn_fused_lstm_cell": _fused_lstm,
    "_thnn_fused_gru_cell": _fused_gru,
    "_thnn_fused_gru_cell_backward": _fused_gru_backward,
}
