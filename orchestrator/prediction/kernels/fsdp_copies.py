"""The kernels with which FSDP packs many tensors into one buffer and unpacks them (native/cuda/TensorShape.cu).

Each uploads a table of 64-bit numbers, with a few for each tensor and one for each block of threads.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...protocol.cards import GpuSpec
from ..rounding import ceil_div
from .reductions import threads_per_multiprocessor
from .traced_gpu import TracedGpu

_BLOCK_THREADS = 128  # BLOCK_SIZE
_BLOCK_BYTES = _BLOCK_THREADS * 16  # BYTES_PER_THREAD


def kernels(gpu: TracedGpu) -> dict[str, Callable[..., Any]]:
    """Return the kernels by operator, some of which the installed torch may lack. They copy no values."""

    def unpack(whole: Tensor, sizes: list[int], dim: int = 0, *, out: list[Tensor]) -> None:
        parts = [size * whole.stride(dim) * whole.itemsize for size in sizes]
        blocks = gpu.ask(lambda spec: _blocks_to_unpack(spec, parts, math.prod(whole.shape[:dim])))
        whole.new_empty(4 * len(sizes) + 1 + blocks, dtype=torch.int64)

    return {
        "fsdp::all_gather_copy_in": _copy_in,
        "fsdp::split_with_sizes_copy": unpack,
        "fsdp::chunk_cat": _pack,
        "fsdp::chunk_cat_mixed_dtype": _pack_mixed_dtypes,
    }


def _copy_in(inputs: list[Tensor], whole: Tensor, sizes: list[int], count: int, rank: int) -> tuple[Tensor, Tensor]:
    return whole.narrow(0, count * rank, count), whole


def _blocks_to_unpack(gpu: GpuSpec, parts: Sequence[int], ranks: int) -> int:
    """split_with_sizes_copy_out_cuda_contiguous_no_cast: beyond twice the blocks that fit, each does more work."""
    wanted = sum(ceil_div(size, _BLOCK_BYTES) for size in parts) * ranks
    resident = gpu.multiprocessors * threads_per_multiprocessor(gpu) // _BLOCK_THREADS
    excess = max(ceil_div(wanted, 2 * resident), 1)
    rounds = ceil_div(excess, min(math.ceil(math.sqrt(excess)), ranks))
    return sum(ceil_div(size, _BLOCK_BYTES * rounds) for size in parts)


def _pack(tensors: list[Tensor], dim: int, ranks: int, *, out: Tensor) -> None:
    """get_chunk_cat_metadata"""
    parts = (ceil_div(x.shape[dim], ranks) * math.prod(x.shape[dim + 1 :]) * out.itemsize for x in tensors)
    out.new_empty(6 * len(tensors) + 2 + sum(ceil_div(size, _BLOCK_BYTES) for size in parts), dtype=torch.int64)


def _pack_mixed_dtypes(
    tensors: list[Tensor], dim: int, ranks: int, *, out: Tensor, num_leading_dims: list[int] | None = None
) -> None:
    """Model chunk_cat_mixed_dtype_cuda of torch/csrc/distributed/fsdp/ChunkCat.cu.

    Its fused kernel casts one 16-bit dtype to float32 as it copies, with one table for both launches. Any other mix of
    dtypes is cast first.
    """
    dtypes = {tensor.dtype for tensor in tensors}
    is_fused = out.dtype == torch.float32 and dtypes - {out.dtype} in ({torch.bfloat16}, {torch.float16})
    if len(dtypes) > 1 and not (is_fused and all(tensor.is_contiguous() for tensor in tensors)):
        tensors = [tensor.to(out.dtype) for tensor in tensors]
    if num_leading_dims:  # each index into the leading dimensions is a separate input
        pairs = zip(tensors, num_leading_dims, strict=True)
        tensors = [part for tensor, count in pairs for part in tensor.reshape(-1, *tensor.shape[count:]).unbind()]
    _pack(tensors, dim, ranks, out=out)
