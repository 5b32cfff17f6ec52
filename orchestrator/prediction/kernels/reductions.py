"""Rules for sums, means, their like, and cumulative sums.

A long reduction is split between thread blocks, which combine their results in a buffer that can be large. Its size
follows from the launch geometry, so most of this file works that out.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...protocol.cards import GpuSpec
from ..rounding import ceil_div
from .allocations import FLOAT32_BYTES, INT32_BYTES, KernelAllocations, rule

Dims = Sequence[int] | int | None

# native/cuda/Reduce.cuh, ReduceConfig::set_block_dimension
_THREADS_PER_BLOCK = 512  # mnt_wrapper::MAX_NUM_THREADS
_WARP_SIZE = 32
# native/cuda/Reduce.cuh, setReduceConfig
_VECTOR_SIZE = 4  # input_vec_size, and the most that get_output_vec_size returns
_VECTORISED_FROM_INPUTS = 128
_FEWEST_VALUES_PER_THREAD = 16  # min_values_per_thread
_MOST_VALUES_PER_THREAD = 256  # max_values_per_thread
# The device property maxThreadsPerMultiProcessor, which setReduceConfig reads, by compute capability. PyTorch's own
# table is CUDA_MAX_THREADS_PER_SM in torch/headeronly/macros/Macros.h.
_THREADS_PER_MULTIPROCESSOR = {(7, 5): 1024, (8, 0): 2048, (9, 0): 2048, (10, 0): 2048}
_USUAL_THREADS_PER_MULTIPROCESSOR = 1536

# native/SharedReduceOps.h: a WelfordData of floats, or the (value, int64 index) pair of argmax
_STATE_BYTES = 16

# From traces: CUB's scratch for scanning 900 elements, which native/cuda/ScanUtils.cuh, scan_dim, leads to through
# cuda/cub.cuh, inclusive_scan. It grows slowly with the length, which the rule leaves out.
_SCAN_SCRATCH_BYTES = 1279


class _Axis(NamedTuple):
    stride: int
    length: int


class _Geometry(NamedTuple):
    """How a reduction lays out one thread block."""

    inputs: int  # for each output
    outputs: int
    along_memory: bool  # neighbours in memory go into the same output
    width: int  # threads along the axis that is fastest in memory
    height: int
    outputs_per_thread: int


def _coalesce(axes: list[_Axis]) -> list[_Axis]:
    """The axes from the fastest to the slowest, with those that continue each other in memory merged."""
    merged: list[_Axis] = []
    for axis in sorted(axis for axis in axes if axis.length > 1):
        if merged and merged[-1].stride * merged[-1].length == axis.stride:
            merged[-1] = _Axis(merged[-1].stride, merged[-1].length * axis.length)
        else:
            merged.append(axis)
    return merged


def _split_axes(x: Tensor, dims: Dims) -> tuple[list[_Axis], list[_Axis]]:
    """The axes that are reduced, and those that are kept."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.dim())
    chosen = {dim % x.dim() for dim in listed}
    reduced: list[_Axis] = []
    kept: list[_Axis] = []
    for dim in range(x.dim()):
        (reduced if dim in chosen else kept).append(_Axis(x.stride(dim), x.shape[dim]))
    return _coalesce(reduced), _coalesce(kept)


def _floor_power_of_two(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)


def _geometry(reduced: list[_Axis], kept: list[_Axis]) -> _Geometry:
    """The first half of setReduceConfig, and set_block_dimension."""
    inputs = math.prod(axis.length for axis in reduced)
    outputs = math.prod(axis.length for axis in kept)
    along_memory = not kept or reduced[0].stride < kept[0].stride
    outputs_per_thread = 1
    if along_memory:
        most_width, most_height = inputs, outputs
        if len(reduced) == 1 and reduced[0].stride == 1 and inputs >= _VECTORISED_FROM_INPUTS:
            most_width //= _VECTOR_SIZE
    else:
        if kept[0].stride == 1:
            other_strides = [axis.stride for axis in reduced + kept[1:]]
            outputs_per_thread = math.gcd(_VECTOR_SIZE, kept[0].length, *other_strides)
        most_width, most_height = outputs // outputs_per_thread, inputs
    most_width, most_height = _floor_power_of_two(most_width), _floor_power_of_two(most_height)
    threads = _THREADS_PER_BLOCK // outputs_per_thread
    height = min(most_height, threads // min(most_width, _WARP_SIZE))
    width = min(most_width, threads // height)
    return _Geometry(inputs, outputs, along_memory, width, height, outputs_per_thread)


def _grid_width(block: _Geometry) -> int:
    """How many blocks it takes to cover the outputs once."""
    return block.outputs if block.along_memory else ceil_div(block.outputs, block.outputs_per_thread * block.width)


def _blocks_per_output(gpu: GpuSpec, block: _Geometry) -> int:
    """The second half of setReduceConfig, which calls this ctas_per_output."""
    values_per_thread = ceil_div(block.inputs, block.width) if block.along_memory else block.inputs
    if values_per_thread < min(_FEWEST_VALUES_PER_THREAD * block.height, _MOST_VALUES_PER_THREAD):
        return 1  # each row of the block has an output of its own
    values_per_thread = ceil_div(values_per_thread, block.height)
    resident_blocks = gpu.multiprocessors * (threads_per_multiprocessor(gpu) // (block.width * block.height))
    if values_per_thread < _MOST_VALUES_PER_THREAD or _grid_width(block) > resident_blocks:
        return 1
    to_fill_the_gpu = ceil_div(resident_blocks, _grid_width(block))
    most = ceil_div(values_per_thread, _FEWEST_VALUES_PER_THREAD)
    fewest = ceil_div(values_per_thread, _MOST_VALUES_PER_THREAD)
    return max(min(to_fill_the_gpu, most), fewest)


def reduction_buffers(
    allocs: KernelAllocations, x: Tensor, dims: Dims = None, accumulator_bytes: int = FLOAT32_BYTES
) -> None:
    """The temporaries of reducing `x` over `dims`: native/cuda/Reduce.cuh, gpu_reduce_kernel."""
    if not x.dim() or not x.numel():
        return
    reduced, kept = _split_axes(x, dims)
    if not reduced:
        return
    block = _geometry(reduced, kept)
    blocks = _blocks_per_output(allocs.gpu, block)
    if blocks > 1:
        size = accumulator_bytes * block.outputs * blocks  # ReduceConfig::global_memory_size
        if not block.along_memory:
            size *= block.width * block.outputs_per_thread
        buffer = allocs.temporary(size)
        semaphores = allocs.temporary(INT32_BYTES * _grid_width(block))  # ReduceConfig::semaphore_size
        allocs.free(semaphores, buffer)


@rule("sum", "mean", "prod", "amax", "amin", "nansum")
def _sum(allocs: KernelAllocations, x: Tensor, dims: Dims = None, *_: Any, **__: Any) -> None:
    allocs.output()
    out = allocs.outputs[0]
    if out is None:
        return
    kernel_converts = x.dtype in (torch.float16, torch.bfloat16) and out.dtype == torch.float32
    if out.dtype != x.dtype and not kernel_converts and not x.is_complex():
        allocs.copy(x, out.dtype)
    reduction_buffers(allocs, x, dims, max(out.element_size(), FLOAT32_BYTES))


@rule("linalg_vector_norm")
def _vector_norm(allocs: KernelAllocations, x: Tensor, order: float = 2, dims: Dims = None, *_: Any, **__: Any) -> None:
    _sum(allocs, x, dims)


@rule("argmax", "argmin", "max", "min", "var", "std", "var_mean", "std_mean")
def _with_state(allocs: KernelAllocations, x: Tensor, dims: Any = None, *_: Any, **__: Any) -> None:
    """Reductions that accumulate more than one number. In some overloads the second argument is not `dims`."""
    allocs.output()
    if isinstance(dims, Tensor):  # max(x, other) is elementwise
        return
    reduction_buffers(allocs, x, None if isinstance(dims, bool) else dims, _STATE_BYTES)  # a bool is var's `unbiased`


@rule("logsumexp")
def _logsumexp(allocs: KernelAllocations, x: Tensor, dims: Dims, *_: Any) -> None:
    allocs.output()
    out = allocs.outputs[0]
    allocs.temporary(0 if out is None else out.nbytes)  # the maxima
    allocs.copy(x)  # x less its maxima
    reduction_buffers(allocs, x, dims)


@rule("cumsum", "cumprod")
def _scan(allocs: KernelAllocations, x: Tensor, dim: int, **_: Any) -> None:
    allocs.output()
    out = allocs.outputs[0]
    if out is not None and out.dtype != x.dtype:
        allocs.copy(x, out.dtype)
    else:
        allocs.contiguous(x)
    if x.dim() and x.numel() == x.shape[dim]:  # only a single row goes to CUB
        allocs.temporary(_SCAN_SCRATCH_BYTES)


def threads_per_multiprocessor(gpu: GpuSpec) -> int:
    return _THREADS_PER_MULTIPROCESSOR.get(gpu.capability, _USUAL_THREADS_PER_MULTIPROCESSOR)
