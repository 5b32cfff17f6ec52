"""Rules for embeddings and for writing through indices. To add up repeated indices, their kernels sort them."""

import math
from typing import Any

import torch
from torch import Tensor

from .allocations import FLOAT32_BYTES, INT64_BYTES, KernelAllocations, rule
from .sorting import radix_sort_bytes

# native/cuda/Embedding.cu, embedding_dense_backward_cuda
_MOST_IDS_WITHOUT_SORTING = 3072
# native/cuda/EmbeddingBackwardKernel.cu, embedding_backward_cuda_kernel
_ROWS_PER_PARTIAL_SUM = 10  # NROWS_PER_THREAD
# Its condition `use_fused_kernel`, which counts blocks. The rule approximates it, in elements.
_FUSED_FROM_PARTIAL_SUMS_PER_SEGMENT = 4
_FUSED_BELOW_ELEMENTS_PER_MULTIPROCESSOR = 4 * 1024  # MAX_ATOMIC_ACCUM_BLOCKS_PER_SM * MAX_BLOCK_SIZE


@rule("embedding")
def _embedding(allocs: KernelAllocations, weight: Tensor, ids: Tensor, *_: Any, **__: Any) -> None:
    allocs.contiguous(ids)


@rule("embedding_dense_backward")
def _embedding_backward(
    allocs: KernelAllocations, grad: Tensor, ids: Tensor, vocabulary: int, padding: int, by_frequency: bool
) -> None:
    """The comments give the tensors' names in the two functions above. A segment is a run of equal sorted ids."""
    allocs.contiguous(ids, grad)
    count, id_bytes, width = ids.numel(), ids.element_size(), grad.shape[-1]
    if count <= _MOST_IDS_WITHOUT_SORTING and not by_frequency:
        return
    allocs.copy(ids)  # sorted_indices
    allocs.copy(ids)  # orig_indices
    positions = allocs.copy(ids)  # range
    allocs.scratch(radix_sort_bytes(count, id_bytes))
    allocs.free(positions)

    allocs.output()
    segments = min(count, vocabulary)
    partial_sums = count // _ROWS_PER_PARTIAL_SUM + segments
    allocs.temporary(count * id_bytes)  # segment_offsets
    allocs.temporary(INT64_BYTES)  # num_of_segments_tensor
    allocs.temporary(segments * id_bytes)  # partials_per_segment
    allocs.temporary(segments * id_bytes)  # partials_per_segment_offset
    allocs.temporary(INT64_BYTES)  # num_of_partial_segments_tensor
    allocs.temporary(partial_sums * id_bytes)  # partial_segment_offset
    fused = (
        not torch.are_deterministic_algorithms_enabled()  # the fused kernel adds atomically
        and partial_sums > _FUSED_FROM_PARTIAL_SUMS_PER_SEGMENT * segments
        and segments * width < _FUSED_BELOW_ELEMENTS_PER_MULTIPROCESSOR * allocs.gpu.multiprocessors
    )
    rows = segments if fused else partial_sums  # of grad_weight_acc, or of grad_weight_per_segment
    allocs.temporary(rows * width * max(grad.element_size(), FLOAT32_BYTES))


@rule("index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put")
def _index_put(
    allocs: KernelAllocations, x: Tensor, indices: Any, value: Tensor, accumulate: bool = False, *_: Any, **__: Any
) -> None:
    """native/cuda/Indexing.cu, index_put_with_sort_kernel."""
    allocs.output()
    used = [index for index in indices if index is not None]
    sorts_indices = accumulate or (torch.are_deterministic_algorithms_enabled() and value.numel() > 1)
    if not sorts_indices or any(index.dtype == torch.bool for index in used):
        return
    count = math.prod(torch.broadcast_shapes(*(index.shape for index in used)))
    allocs.contiguous(x)
    allocs.temporary(count * INT64_BYTES)  # linearIndex
    allocs.contiguous(value)
    for _name in ("sorted_indices", "orig_indices", "range"):
        allocs.temporary(count * INT64_BYTES)
    slices = x.numel() * count // max(value.numel(), 1)  # no index is larger, so fewer bits are sorted
    allocs.temporary(radix_sort_bytes(count, INT64_BYTES, slices.bit_length()))


@rule("masked_scatter", "masked_scatter_")
def _masked_scatter(allocs: KernelAllocations, x: Tensor, mask: Tensor, source: Tensor, **_: Any) -> None:
    """native/cuda/IndexKernel.cpp, masked_scatter__cuda. It numbers the elements that the mask selects."""
    allocs.output()
    allocs.temporary(x.numel() * INT64_BYTES)
    allocs.contiguous(source, mask.expand(x.shape))
