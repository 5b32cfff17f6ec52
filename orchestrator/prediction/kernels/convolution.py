"""Rules for convolutions. Their workspaces are estimates, and the row says so."""

from typing import Any

import torch
from torch import Tensor

from ..rounding import ceil_div, round_up
from .allocations import FLOAT32_BYTES, KernelAllocations, is_channels_last, rule
from .reductions import reduction_buffers

# Part of the estimate: cuDNN's copies pad the channels to a multiple of this.
_CHANNEL_ALIGNMENT_BYTES = 16
# From traces: the rows and columns of the weights' gradient that one multiprocessor works on.
_GRADIENT_TILE = (128, 64)
_IMAGE_CHANNELS = 3


@rule("convolution")
def _convolution(allocs: KernelAllocations, x: Tensor, weight: Tensor, *rest: Any) -> None:
    _make_dense(allocs, x)
    allocs.output()
    assert allocs.outputs[0] is not None
    workspace = _cudnn_bytes(allocs, x, weight, allocs.outputs[0], stride=rest[1], groups=rest[-1])
    allocs.scratch(0 if _is_matrix_product(weight, *rest) else workspace)


@rule("convolution_backward")
def _convolution_backward(allocs: KernelAllocations, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> None:
    stride, (groups, wanted) = rest[1], rest[-2:]
    of_input, of_weight, of_bias = range(3)  # the gradients, as numbered in the outputs and in `wanted`
    _make_dense(allocs, x, grad)
    workspace = _cudnn_bytes(allocs, x, weight, grad, stride, groups)
    scratch = {
        of_input: 0 if _is_matrix_product(weight, *rest[:-1]) else workspace,
        of_weight: workspace and workspace + _partial_sums_bytes(allocs, weight),
    }
    for index in (of_input, of_weight) if workspace else (of_weight, of_input):
        allocs.output(index, size=None if wanted[index] else 0)
        allocs.scratch(scratch[index] if wanted[index] else 0)
    allocs.output(of_bias, size=None if wanted[of_bias] else 0)
    if wanted[of_bias]:
        reduction_buffers(allocs, grad, [0, *range(2, grad.dim())])


def _is_matrix_product(weight: Tensor, _bias: Any, stride: list[int], padding: list[int], *rest: Any) -> bool:
    """From traces: cuDNN makes no copies for the output of such a 1x1 convolution, nor for its input's gradient."""
    groups = rest[-1]
    return weight.shape[2:].numel() == 1 and set(stride) == {1} and not any(padding) and groups == 1


def _make_dense(allocs: KernelAllocations, *tensors: Tensor) -> None:
    """Copy the tensors that are neither contiguous nor channels-last."""
    allocs.contiguous(*(tensor for tensor in tensors if not is_channels_last(tensor)))


def _partial_sums_bytes(allocs: KernelAllocations, weight: Tensor) -> int:
    """Small weights have too few tiles to keep the GPU busy, so cuDNN cuts the batch into parts, each with its sums."""
    rows, columns = _GRADIENT_TILE
    tiles = ceil_div(len(weight), rows) * ceil_div(weight.numel() // len(weight), columns)
    return max(allocs.gpu.multiprocessors // tiles - 1, 0) * weight.numel() * FLOAT32_BYTES


def _cudnn_bytes(
    allocs: KernelAllocations, x: Tensor, weight: Tensor, out: Tensor, stride: list[int], groups: int
) -> int:
    """An estimate of the workspace that native/cudnn/Conv_v8.cpp, run_conv_plan, allocates.

    cuDNN picks the algorithm, and so the size. Most of its algorithms make channels-last copies of all three tensors.
    """
    if weight.shape[1] == 1 and groups > 1:  # a depthwise convolution has a kernel of PyTorch's own
        return 0
    allocs.warning = "cuDNN's workspaces for convolutions are estimated, so the figures are less sure"
    if is_channels_last(x) or is_channels_last(weight):
        return 0
    if x.shape[1] <= _IMAGE_CHANNELS and set(stride) == {1} and x.dtype != torch.bfloat16:
        return 0  # from traces: an image's few channels are read where they lie
    channel_multiple = _CHANNEL_ALIGNMENT_BYTES // x.element_size()
    return sum(t.nbytes // t.shape[1] * round_up(t.shape[1], channel_multiple) for t in (x, weight, out))
