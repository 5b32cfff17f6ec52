"""Rules for the three fused attention kernels. Their inputs have the shape (batch, heads, length, head_dim)."""

import math
from typing import Any

import torch
from torch import Tensor

from ...protocol.cards import GpuSpec
from ..rounding import ceil_div, round_up
from . import deterministic
from .allocations import FLOAT32_BYTES, KernelAllocations, rule

# cuDNN. These, and the formulas of its two rules, are from traces. PyTorch allocates whatever workspace cuDNN asks for,
# in native/cudnn/MHA.cpp, run_cudnn_SDP_fprop and run_cudnn_SDP_bprop.
_CUDNN_FIXED_BYTES = 256
_CUDNN_DECODING_FIXED_BYTES = 128
_CUDNN_SPLITS_FROM_KEYS = 512
_CUDNN_FEWEST_KEYS_PER_SPLIT = 128

# Flash attention: native/transformers/cuda/flash_attn/flash_api.cpp.
_FLASH_LENGTH_MULTIPLE = 128  # mha_bwd, seqlen_q_rounded
_FLASH_QUERIES_PER_BLOCK = 64  # set_params_splitkv, num_m_blocks
_FLASH_BLOCKS_PER_MULTIPROCESSOR = 2  # set_params_splitkv
_FLASH_MOST_SPLITS = 128  # set_params_splitkv
_FLASH_BUSY_ENOUGH = 0.8  # num_splits_heuristic
_FLASH_EFFICIENT_ENOUGH = 0.85  # num_splits_heuristic

# Memory-efficient attention: native/transformers/cuda/mem_eff_attention/.
# Up to this head size, sums stay in registers. Above it, half precision needs float32 buffers for them:
# kernel_forward.h, kNeedsOutputAccumulatorBuffer, and kernel_backward.h, kNeedsAccumGradK and kNeedsAccumGradV.
_EFFICIENT_LARGEST_HEAD_IN_REGISTERS = 128
_EFFICIENT_TILE_HEADER_BYTES = 16  # kernel_backward.h, GradQTempStorage: a lock, a counter and padding


@rule("_scaled_dot_product_cudnn_attention")
def _cudnn(
    allocs: KernelAllocations, q: Tensor, k: Tensor, v: Tensor, mask: Any, keep_logsumexp: bool, *_: Any, **__: Any
) -> None:
    allocs.output(6, 7)  # the random seed and offset
    allocs.output(0)
    allocs.output(1, size=None if keep_logsumexp else 0)
    batch, heads, queries, _head_dim = q.shape
    kv_heads, keys = k.shape[1:3]
    splits = min(allocs.gpu.multiprocessors // (batch * kv_heads), keys // _CUDNN_FEWEST_KEYS_PER_SPLIT)
    if queries > 1:
        allocs.temporary(_CUDNN_FIXED_BYTES)
    elif mask is None and keys >= _CUDNN_SPLITS_FROM_KEYS and splits > 1:
        # Decoding splits the keys, as flash attention does. Each split keeps an output and two more numbers a head.
        floats = splits * batch * heads * (v.shape[-1] + 2)
        allocs.temporary(_CUDNN_DECODING_FIXED_BYTES + floats * FLOAT32_BYTES)


@rule("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(
    allocs: KernelAllocations, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any
) -> None:
    allocs.output()
    batch, heads, queries, head_dim = q.shape
    kv_heads, keys = k.shape[1:3]
    # The size of q's gradient in float32, and one more number for each query.
    size = _CUDNN_FIXED_BYTES + batch * heads * queries * (head_dim + 1) * FLOAT32_BYTES
    if kv_heads != heads:  # the gradients of k and v for every query head
        size += batch * heads * keys * (head_dim + v.shape[-1]) * q.element_size()
    allocs.temporary(size)


def _flash_padded_head(head_dim: int) -> int:
    """head_size_rounded in mha_fwd and mha_bwd. Some versions of them round sizes from 129 to 160 up to 192."""
    return round_up(head_dim, 32) if head_dim <= 192 else 256


def _flash_keys_per_block(head_dim: int) -> int:
    """block_n in set_params_splitkv."""
    if head_dim <= 64:
        return 256
    return 128 if head_dim <= 128 else 64


def _flash_splits(gpu: GpuSpec, sequences: int, queries: int, keys: int, head_dim: int) -> int:
    """Into how many parts the keys are cut, to keep the GPU busy when there are few queries: num_splits_heuristic."""
    query_blocks = sequences * ceil_div(queries, _FLASH_QUERIES_PER_BLOCK)
    key_blocks = ceil_div(keys, _flash_keys_per_block(head_dim))
    resident_blocks = _FLASH_BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors
    if query_blocks >= _FLASH_BUSY_ENOUGH * resident_blocks:
        return 1
    efficiency = {}
    for splits in range(1, min(_FLASH_MOST_SPLITS, resident_blocks, key_blocks) + 1):
        shortens_each = splits == 1 or ceil_div(key_blocks, splits) != ceil_div(key_blocks, splits - 1)
        if shortens_each:
            waves = query_blocks * splits / resident_blocks
            efficiency[splits] = waves / math.ceil(waves)
    enough = _FLASH_EFFICIENT_ENOUGH * max(efficiency.values())
    return min(splits for splits in efficiency if efficiency[splits] >= enough)


@rule("_scaled_dot_product_flash_attention")
def _flash(
    allocs: KernelAllocations, q: Tensor, k: Tensor, v: Tensor, dropout: float = 0.0, *_: Any, **__: Any
) -> None:
    """mha_fwd."""
    allocs.output(0, 1)  # the result and its logsumexp
    if dropout:
        return
    batch, heads, queries, head_dim = q.shape
    kv_heads, keys = k.shape[1:3]
    if queries == 1:  # the query heads that share a key head are then treated as its queries
        heads, queries = kv_heads, heads // kv_heads
    splits = _flash_splits(allocs.gpu, batch * heads, queries, keys, head_dim)
    if splits > 1:
        rows = splits * batch * heads * queries
        allocs.temporary(rows * FLOAT32_BYTES)  # softmax_lse_accum
        allocs.temporary(rows * _flash_padded_head(head_dim) * FLOAT32_BYTES)  # out_accum


@rule("_scaled_dot_product_flash_attention_backward")
def _flash_backward(
    allocs: KernelAllocations, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, *_: Any, **__: Any
) -> None:
    """mha_bwd."""
    batch, heads, queries, head_dim = q.shape
    kv_heads, keys = k.shape[1:3]
    allocs.contiguous(grad.transpose(1, 2), out.transpose(1, 2))
    allocs.output()
    rows = batch * heads * round_up(queries, _FLASH_LENGTH_MULTIPLE)
    allocs.temporary(rows * FLOAT32_BYTES)  # softmax_d
    # A deterministic run gives each split of the keys its own accumulator, in place of atomic additions into one.
    split_count = ceil_div(allocs.gpu.multiprocessors, batch * heads) if deterministic.is_enforced() else 1
    allocs.temporary(split_count * rows * _flash_padded_head(head_dim) * FLOAT32_BYTES)  # dq_accum
    if kv_heads != heads:
        for _name in ("dk_expanded", "dv_expanded"):
            allocs.temporary(batch * heads * keys * head_dim * q.element_size())


@rule("_scaled_dot_product_efficient_attention")
def _efficient(allocs: KernelAllocations, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> None:
    allocs.output(2, 3, size=0)  # the random seed and offset stay on the host
    allocs.output(0, 1)  # the result and its logsumexp
    if v.shape[-1] > _EFFICIENT_LARGEST_HEAD_IN_REGISTERS and q.dtype != torch.float32:
        allocs.temporary(math.prod(q.shape[:3]) * v.shape[-1] * FLOAT32_BYTES)


def _efficient_tile(head_dim: int, half: bool) -> tuple[int, int]:
    """(kBlockSizeI, kBlockSizeJ) of the backward kernel, out of those that kernels/cutlassB.h lists for Sm80."""
    if head_dim <= 64:
        return 64, 64
    return (128, 128) if half and head_dim <= 128 else (128, 64)


@rule("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(
    allocs: KernelAllocations, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any
) -> None:
    batch, heads, queries, head_dim = q.shape
    allocs.contiguous(grad.transpose(1, 2))
    allocs.output()
    if k.shape[1] != heads:  # the gradients of k and v for every query head, which a second kernel adds up
        for each in (k, v):
            allocs.temporary(each.nbytes // each.shape[1] * heads)

    # `delta` is (grad * out).sum(-1). The kernel computes it only in half precision: kKernelComputesDelta.
    half = q.dtype != torch.float32
    delta_bytes = batch * heads * queries * FLOAT32_BYTES
    if half:
        allocs.temporary(delta_bytes)
    else:
        product = allocs.copy(grad)
        sums = allocs.temporary(delta_bytes)
        allocs.temporary(delta_bytes)  # the sums, transposed
        allocs.free(product, sums)

    # kernel_backward.h, Params::workspace_size: for each head, workspace_elements_gq, _gk and _gv.
    rows, columns = _efficient_tile(head_dim, half)
    tiles = ceil_div(queries, rows) * ceil_div(head_dim, columns)
    size = tiles * (rows * columns * FLOAT32_BYTES + _EFFICIENT_TILE_HEADER_BYTES)
    if half and head_dim > _EFFICIENT_LARGEST_HEAD_IN_REGISTERS:
        widths = round_up(head_dim, rows) + round_up(v.shape[-1], rows)
        size += round_up(k.shape[2], columns) * widths * FLOAT32_BYTES
    allocs.temporary(batch * heads * size)
