"""Rules for softmax, layer and RMS norms, and dropout."""

from typing import Any

import torch
from torch import Tensor

from ..rounding import ceil_div
from .allocations import KernelAllocations, rule
from .reductions import reduction_buffers

# native/cuda/layer_norm_kernel.cu, LaunchGammaBetaBackwardCUDAKernel
_MOST_ROWS_IN_ONE_PASS = 64 * 1024  # its limit on M
_COLUMNS_PER_BLOCK = 32  # block_dim_x
_ROWS_PER_BLOCK = 32  # rows_per_block_y


@rule("_softmax", "_log_softmax")
def _softmax(allocs: KernelAllocations, x: Tensor, *_: Any, **__: Any) -> None:
    allocs.output()
    allocs.contiguous(x)


@rule("_softmax_backward_data")
def _softmax_backward(allocs: KernelAllocations, grad: Tensor, output: Tensor, *_: Any, **__: Any) -> None:
    allocs.output()
    product = torch.empty_like(grad)  # grad * output, which is laid out like grad
    allocs.copy(product)
    allocs.contiguous(product, output)


@rule("_log_softmax_backward_data")
def _log_softmax_backward(allocs: KernelAllocations, grad: Tensor, output: Tensor, *_: Any, **__: Any) -> None:
    allocs.output()
    allocs.contiguous(grad, output)


@rule("native_layer_norm", "_fused_rms_norm")
def _norm(allocs: KernelAllocations, x: Tensor, *_: Any, **__: Any) -> None:
    allocs.contiguous(x)


@rule("native_layer_norm_backward", "_fused_rms_norm_backward")
def _norm_backward(allocs: KernelAllocations, grad: Tensor, x: Tensor, *_: Any, **__: Any) -> None:
    allocs.contiguous(x)
    allocs.output()
    allocs.contiguous(grad)
    parameter_grads = allocs.outputs[1:]
    width = max((out.numel() for out in parameter_grads if out is not None), default=0)
    if not width:
        return
    rows = x.numel() // width
    if rows > _MOST_ROWS_IN_ONE_PASS and width // _COLUMNS_PER_BLOCK < allocs.gpu.multiprocessors // 2:
        # With many short rows, each block sums a few of them, and a second pass adds up the blocks' sums.
        block_sums = x.new_empty(ceil_div(rows, _ROWS_PER_BLOCK), width)
        for _grad in parameter_grads:
            allocs.copy(block_sums)
        reduction_buffers(allocs, block_sums, 0)


@rule("native_dropout")
def _dropout(allocs: KernelAllocations, *_: Any, **__: Any) -> None:
    allocs.output(1, 0)  # the mask comes first
