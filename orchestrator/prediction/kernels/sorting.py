"""Rules for sort, topk and isin."""

import math
from typing import Any

import torch
from torch import Tensor

from ...protocol.cards import GpuSpec
from ..rounding import ceil_div, round_up
from . import releases
from .allocations import INT64_BYTES, KernelAllocations, rule

# From traces: the scratch memory of CUB's radix sort. PyTorch asks CUB for its size, and allocates it, in
# cuda/cub.cuh, CUB_WRAPPER.
_RADIX_ALIGNMENT = 256
_RADIX_BITS_PER_PASS = 8
_RADIX_BYTES_PER_PASS = 2048
_RADIX_ITEMS_PER_TILE = 4608
_RADIX_BYTES_PER_TILE = 1024
_RADIX_FIXED_BYTES = 511
# CUB's too: up to here one block sorts everything, and the scratch is one byte. No recorded trace is this short.
_RADIX_SINGLE_TILE_ITEMS = 2304

# native/cuda/Sort.h, should_use_small_sort
_LONGEST_SMALL_SORT = 4096
# native/cuda/SortStable.cu, launch_stable_sort_kernel
_SORTED_ROW_BY_ROW_FROM_LENGTH = 1_000_000
_SEGMENTED_SORT_FROM_ROWS = 128

# native/cuda/TensorTopK.cu, should_use_multiblock: with up to this many rows, the length from which several blocks
# share each row.
_TOPK_MULTIBLOCK_FROM = ((20, 20_000), (40, 10_000), (80, 8000), (199, 5000), (799, 3000), (4000, 800), (math.inf, 400))
# native/cuda/TensorTopK.cu, mbtopk::get_items_per_thread
_TOPK_THREADS_PER_BLOCK = 256  # BLOCK_THREADS
_TOPK_BLOCKS_PER_MULTIPROCESSOR = 6  # 65,536 registers, at REGS_PER_THREAD = 40
_TOPK_FEWEST_ITEMS_PER_THREAD, _TOPK_MOST_ITEMS_PER_THREAD = 4, 64
# native/cuda/TensorTopK.cu, mbtopk::launch. The rule merges its buffers into one.
_TOPK_BYTES_PER_BLOCK = 528  # `counts` (256 shorts), and 16 bytes to cover `withinKCounts` and `kthCounts` (4 each)
_TOPK_BYTES_PER_ROW = 1024  # `digit_cum_sum` (256 uint32)

# torch/_native/ops/topk/aot.py: kernels that keep a row in one block, and allocate only their results. Some rows
# below these lengths use them too. There the rule adds a temporary of about 1.5 KiB a row that does not exist.
_COMPILED_TOPK_MAJORS = (9, 10)
_COMPILED_TOPK_DTYPES = (torch.float32, torch.bfloat16)
_COMPILED_TOPK_MIN_LENGTH_BY_K = {64: 2048, 128: 2048, 256: 2048, 512: 4096, 1024: 32768}
_COMPILED_TOPK_LENGTH_MULTIPLE = 4

# native/TensorCompare.cpp, isin_Tensor_Tensor_out: it compares all pairs for up to factor * elements ** exponent
# candidates, and calls isin_sorting for more.
_ISIN_FACTOR, _ISIN_EXPONENT = 10, 0.145
# An estimate for all of isin_sorting's tensors. No recorded trace takes that path.
_ISIN_SORTING_BYTES_PER_ELEMENT = 48


def radix_sort_bytes(count: int, key_bytes: int, key_bits: int = 0) -> int:
    """CUB's scratch for sorting keys with int64 values: a second copy of both, and histograms.

    `key_bits` is how many bits of a key are compared, if not all.
    """
    if count <= _RADIX_SINGLE_TILE_ITEMS:
        return 1
    copies = round_up(count * key_bytes, _RADIX_ALIGNMENT) + round_up(count * INT64_BYTES, _RADIX_ALIGNMENT)
    passes = ceil_div(key_bits or 8 * key_bytes, _RADIX_BITS_PER_PASS)
    tiles = ceil_div(count, _RADIX_ITEMS_PER_TILE)
    return copies + passes * _RADIX_BYTES_PER_PASS + tiles * _RADIX_BYTES_PER_TILE + _RADIX_FIXED_BYTES


@rule("sort")
def _sort(allocs: KernelAllocations, x: Tensor, dim: int = -1, *_: Any, **__: Any) -> None:
    """native/cuda/Sort.cpp, sort_cuda_kernel. The three ways to sort long rows are in native/cuda/SortStable.cu."""
    allocs.output()
    if not x.dim():
        return
    length = x.shape[dim]
    if length <= _LONGEST_SMALL_SORT:
        allocs.temporary(length * INT64_BYTES)  # the `arange` of fillSliceWithIndex
        return
    count, key_bytes = x.numel(), x.element_size()
    rows = count // length
    if x.stride(dim) != 1:  # the input, the values and the indices, each with `dim` innermost
        for item_bytes in (key_bytes, key_bytes, INT64_BYTES):
            allocs.temporary(count * item_bytes)
    if rows == 1 or length >= _SORTED_ROW_BY_ROW_FROM_LENGTH:  # segmented_sort_large_segments
        allocs.temporary(length * INT64_BYTES)
        allocs.temporary(radix_sort_bytes(length, key_bytes))
    elif rows < _SEGMENTED_SORT_FROM_ROWS:  # segmented_sort_pairs_by_full_sort
        for item_bytes in (INT64_BYTES, INT64_BYTES, key_bytes):
            allocs.temporary(count * item_bytes)
        allocs.temporary(radix_sort_bytes(count, key_bytes))
    else:  # segmented_sort_pairs: the indices, and then CUB's second copy of the keys and the indices
        allocs.temporary(count * INT64_BYTES)
        allocs.temporary(count * (key_bytes + INT64_BYTES))


def _has_compiled_topk(gpu: GpuSpec, x: Tensor, k: int, dim: int) -> bool:
    length = x.shape[dim]
    return (
        releases.current.has_compiled_topk
        and gpu.capability[0] in _COMPILED_TOPK_MAJORS
        and x.dtype in _COMPILED_TOPK_DTYPES
        and x.is_contiguous()
        and dim in (-1, x.dim() - 1)
        and x.numel() // length >= gpu.multiprocessors
        and length >= _COMPILED_TOPK_MIN_LENGTH_BY_K.get(k, math.inf)
        and length % _COMPILED_TOPK_LENGTH_MULTIPLE == 0
    )


@rule("topk")
def _topk(
    allocs: KernelAllocations, x: Tensor, k: int, dim: int = -1, largest: bool = True, sort: bool = True, **_: Any
) -> None:
    allocs.output()
    allocs.contiguous(x)
    if not x.dim() or not x.numel():
        return
    if largest and sort and _has_compiled_topk(allocs.gpu, x, k, dim):
        return
    length = x.shape[dim]
    rows = x.numel() // length
    if length < next(shortest for most_rows, shortest in _TOPK_MULTIBLOCK_FROM if rows <= most_rows):
        return
    threads = allocs.gpu.multiprocessors * _TOPK_BLOCKS_PER_MULTIPROCESSOR * _TOPK_THREADS_PER_BLOCK
    per_thread = min(max(ceil_div(x.numel(), threads), _TOPK_FEWEST_ITEMS_PER_THREAD), _TOPK_MOST_ITEMS_PER_THREAD)
    blocks = rows * ceil_div(length, per_thread * _TOPK_THREADS_PER_BLOCK)
    allocs.temporary(blocks * _TOPK_BYTES_PER_BLOCK + rows * _TOPK_BYTES_PER_ROW)


@rule("isin")
def _isin(allocs: KernelAllocations, x: Any, candidates: Any, **_: Any) -> None:
    allocs.output()
    if not (isinstance(x, Tensor) and isinstance(candidates, Tensor)):
        return
    if candidates.numel() <= _ISIN_FACTOR * x.numel() ** _ISIN_EXPONENT:
        allocs.temporary(x.numel() * candidates.numel())  # a bool for each pair
    else:
        allocs.temporary((x.numel() + candidates.numel()) * _ISIN_SORTING_BYTES_PER_ELEMENT)
    allocs.temporary(x.numel())  # the result, before it is copied to the output


@rule("multinomial")
def _multinomial(allocs: KernelAllocations, chances: Tensor, count: int, replacement: bool = False, **_: Any) -> None:
    """native/Distributions.cpp, multinomial_out: it divides the chances by noise, and takes the largest."""
    allocs.output()
    allocs.copy(chances)
    if replacement and count > 1:  # this way adds them up instead, normalised
        allocs.copy(chances)
