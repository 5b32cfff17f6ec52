"""scaled_dot_product_attention as on CUDA: which backend a card picks, and how the inputs are prepared for it.

What each backend then allocates is in attention.py.
"""

import math
import os
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.backends import cuda as switches
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from ...protocol.cards import GpuSpec
from . import deterministic, releases
from .traced_gpu import TracedGpu

aten = torch.ops.aten

_HALVES = (torch.float16, torch.bfloat16)
_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
_FLASH_FIRST_PRIORITY = ("flash", "efficient", "math", "cudnn")  # Context.h, sdp_priority_order
_CUDNN_FIRST_PRIORITY = ("cudnn", "flash", "efficient", "math")

# All from native/transformers/cuda/sdp_utils.cpp:
_AMPERE = 8  # the oldest major version for flash attention, cuDNN and bfloat16: check_*_hardware_support
_CUDNN_FIRST_MAJORS = (9, 10)  # check_prefer_cudnn_attention
_FLASH_LARGEST_HEAD = 256  # check_head_dim_size_flash
# check_requires_grad_and_head_dim_gt192_constraints_on_sm86_89_or_120: those cards cannot train heads that are larger
# than the first and up to the second, nor larger ones with dropout.
_FLASH_UNTRAINABLE_HEADS = (192, 224)
_EFFICIENT_HEAD_MULTIPLE_HALF, _EFFICIENT_HEAD_MULTIPLE_FLOAT32 = 8, 4  # minimum_gemm_alignment
_EFFICIENT_ALIGNMENT_BYTES = 16  # check_data_ptr_alignment_mem_efficient
# check_cudnn_tensor_shapes, where the limit also depends on the version of cuDNN
_CUDNN_HEAD_MULTIPLE, _CUDNN_LARGEST_HEAD, _CUDNN_LARGEST_WIDE_HEAD = 8, 128, 256
_CUDNN_TRAINABLE_WIDE_HEADS = ((192, 128), (256, 256))  # of queries and of values: check_cudnn_d256_bprop_head_dim
_CUDNN_DROPOUT_STEPS = 16  # check_cudnn_dropout

# Both from native/transformers/attention.cpp:
_FLASH_HEAD_MULTIPLE = 8  # scaled_dot_product_attention
_EFFICIENT_MASK_ALIGNMENT = 8  # preprocess_mask


def get_default_priority(gpu: GpuSpec) -> tuple[str, ...]:
    """Return the order in which backends are tried, unless the task sets another."""
    prefers_cudnn = gpu.capability[0] in _CUDNN_FIRST_MAJORS and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"
    return _CUDNN_FIRST_PRIORITY if prefers_cudnn else _FLASH_FIRST_PRIORITY


@cache
def _initialize_priority(traced_gpu: TracedGpu) -> None:
    """Mirror priority_order in sdp_utils.cpp: on cards that prefer cuDNN, the first call overwrites any order."""
    if traced_gpu.ask(get_default_priority) == _CUDNN_FIRST_PRIORITY:
        torch._C._set_sdp_priority_order([_BACKENDS[name].value for name in _CUDNN_FIRST_PRIORITY])


def _get_priority(traced_gpu: TracedGpu) -> list[str]:
    """Return the current order of backends, which `sdpa_kernel(..., set_priority=True)` changes."""
    _initialize_priority(traced_gpu)
    order = torch._C._get_sdp_priority_order()
    return [name for number in order for name, backend in _BACKENDS.items() if backend.value == number]


def choose_backend(
    gpu: GpuSpec,
    priority: Sequence[str],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
) -> str:
    """Return the first usable backend in `priority`: native/transformers/cuda/sdp_utils.cpp, select_sdp_backend."""
    usable = {"math": switches.math_sdp_enabled()}
    if all(t.dim() == 4 and t.numel() and t.stride(-1) == 1 and len(t) == len(q) for t in (q, k, v)):
        usable["flash"] = switches.flash_sdp_enabled() and mask is None and _flash_can(gpu, q, k, v, dropout, causal)
        if mask is None or mask.stride(-1) == 1:
            usable["efficient"] = switches.mem_efficient_sdp_enabled() and _efficient_can(gpu, q, k, v)
            usable["cudnn"] = switches.cudnn_sdp_enabled() and _cudnn_can(gpu, q, k, v, mask, dropout)
    for backend in priority:
        if usable.get(backend):
            return backend
    raise RuntimeError(f"No available kernel for scaled_dot_product_attention on a {gpu.name}")


def _needs_grad(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _flash_can(gpu: GpuSpec, q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool) -> bool:
    (major, minor), head_dim = gpu.capability, q.shape[-1]
    little_shared_memory = minor > 0 or major == 12
    above, up_to = _FLASH_UNTRAINABLE_HEADS
    untrainable = little_shared_memory and head_dim > above and (head_dim <= up_to or dropout > 0)
    return (
        flash_runs_on(gpu, q)
        and head_dim == v.shape[-1]
        and not (untrainable and _needs_grad(q, k, v))
        and not (causal and q.shape[2] != k.shape[2])
    )


def _efficient_can(gpu: GpuSpec, q: Tensor, k: Tensor, v: Tensor) -> bool:
    has_dtype = q.dtype in (torch.float16, torch.float32) or (q.dtype in _HALVES and gpu.capability[0] >= _AMPERE)
    multiple = _EFFICIENT_HEAD_MULTIPLE_HALF if q.dtype in _HALVES else _EFFICIENT_HEAD_MULTIPLE_FLOAT32
    has_heads = k.shape[1] == v.shape[1] and (q.shape[1] == k.shape[1] or releases.current.efficient_groups_queries)
    is_aligned = gpu.capability[0] < _AMPERE or all(map(_is_aligned_for_efficient, (q, k, v)))
    return has_dtype and has_heads and is_aligned and all(t.shape[-1] % multiple == 0 for t in (q, v))


def _is_aligned_for_efficient(tensor: Tensor) -> bool:
    offsets = []
    if releases.current.efficient_needs_aligned_offsets:
        offsets.append(tensor.storage_offset())
    if releases.current.efficient_needs_aligned_strides:
        offsets += [stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    return all(offset * tensor.itemsize % _EFFICIENT_ALIGNMENT_BYTES == 0 for offset in offsets)


def _cudnn_can(gpu: GpuSpec, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> bool:
    major, release, widths = gpu.capability[0], releases.current, (q.shape[-1], v.shape[-1])
    trains_wide = release.cudnn_trains_any_wide_head or widths in _CUDNN_TRAINABLE_WIDE_HEADS
    may_be_wide = major in release.cudnn_wide_head_majors and (trains_wide or not _needs_grad(q, k, v))
    largest = _CUDNN_LARGEST_WIDE_HEAD if may_be_wide else _CUDNN_LARGEST_HEAD
    return (
        q.dtype in _HALVES
        and major >= _AMPERE
        and all(width % _CUDNN_HEAD_MULTIPLE == 0 and width <= largest for width in widths)
        and k.shape[2] > 1
        and not (q.shape[2] == 1 and major in release.cudnn_cannot_decode_majors)
        and not (release.cudnn_drops_sixteenths and dropout * _CUDNN_DROPOUT_STEPS % 1)
        and not (mask is not None and _needs_grad(mask))
        and not deterministic.is_enforced()
    )


def flash_attention(q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, scale: float | None) -> Tensor:
    head_dim = q.shape[-1]
    padding = -head_dim % _FLASH_HEAD_MULTIPLE
    if padding:
        q, k, v = (pad(t, (0, padding)) for t in (q, k, v))
    out = aten._scaled_dot_product_flash_attention(q, k, v, dropout, causal, scale=scale)[0]
    return out[..., :head_dim] if padding else out


def flash_runs_on(gpu: GpuSpec, q: Tensor) -> bool:
    return q.dtype in _HALVES and gpu.capability[0] >= _AMPERE and q.shape[-1] <= _FLASH_LARGEST_HEAD


def scaled_dot_product_attention(
    traced_gpu: TracedGpu,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stands in for the function of this name in native/transformers/attention.cpp."""
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError(f"Expected query, key, and value to have the same dtype: {q.dtype}, {k.dtype}, {v.dtype}")
    fuses_more = releases.current.fuses_unbatched_and_one_key_head
    if fuses_more and q.dim() == k.dim() == v.dim() == 3:
        batched = (traced_gpu, q[None], k[None], v[None], mask, dropout, causal)
        return scaled_dot_product_attention(*batched, scale=scale, enable_gqa=enable_gqa).squeeze(0)
    priority = _get_priority(traced_gpu)
    backend = traced_gpu.ask(lambda gpu: choose_backend(gpu, priority, q, k, v, mask, dropout, causal))
    if backend != "math" and q.shape[1] != k.shape[1] and not (enable_gqa or (fuses_more and k.shape[1] == 1)):
        backend = "math"
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.scalar_tensor(-math.inf, dtype=q.dtype, device=q.device))
    training = _needs_grad(q, k, v)
    if backend == "cudnn":
        return aten._scaled_dot_product_cudnn_attention(q, k, v, mask, training, dropout, causal, scale=scale)[0]
    if backend == "flash":
        return flash_attention(q, k, v, dropout, causal, scale)
    if backend == "efficient":
        if mask is not None:
            if any(stride % _EFFICIENT_MASK_ALIGNMENT for stride in mask.stride()[:-1]):
                keys = mask.shape[-1]
                mask = pad(mask, (0, _EFFICIENT_MASK_ALIGNMENT - keys % _EFFICIENT_MASK_ALIGNMENT))[..., :keys]
            mask = mask.expand(*q.shape[:3], k.shape[2])
        return aten._scaled_dot_product_efficient_attention(q, k, v, mask, training, dropout, causal, scale=scale)[0]
    unfused = aten._scaled_dot_product_attention_math
    return unfused(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)[0]
