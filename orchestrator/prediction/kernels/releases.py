"""What differs between releases of torch, in the CUDA builds that pip installs on Linux.

The rules were fitted to 2.11 on a GPU. The later differences were read from each release's wheel, and from the source
named beside each field. To add a release, compare those places and give it a line in RELEASES.
"""

from dataclasses import dataclass, replace

from ...protocol.versions import parse_release


@dataclass(frozen=True)
class Release:
    cudnn: int
    triton: str
    cuda: str = "13.0"
    # cuda/CublasHandlePool.cpp
    large_workspace_majors: tuple[int, ...] = (9,)  # parseChosenWorkspaceSize
    unified_workspace: bool = False  # cuBLASLt uses cuBLAS's, unless told not to: unified_cublas_and_lt_workspaces
    caches_workspaces: bool = True  # else each call allocates and frees its own: isCUDABlasWorkspaceCachingEnabled
    # torch/_native/ops
    has_outer_product_kernel: bool = False  # bmm_outer_product
    has_compiled_topk: bool = False  # topk/aot.py
    # torch/csrc/autograd/FunctionsManual.cpp, as derivatives.py models it
    materializes_mean_gradient: bool = True
    splits_logistic_gradient: bool = False  # into a term for each class, for precision
    # autocast_mode.h
    autocasts_rms_norm: bool = False
    # native/transformers/cuda/sdp_utils.cpp
    cudnn_drops_sixteenths: bool = False  # no other chance of dropout: check_cudnn_dropout
    cudnn_wide_head_majors: tuple[int, ...] = (9,)  # check_cudnn_tensor_shapes
    cudnn_trains_any_wide_head: bool = True  # check_cudnn_d256_bprop_head_dim
    cudnn_cannot_decode_majors: tuple[int, ...] = ()  # is_cudnn_attention_decode_disabled
    efficient_groups_queries: bool = False  # can_use_mem_efficient_attention, supports_gqa
    efficient_needs_aligned_offsets: bool = False  # check_data_ptr_alignment_mem_efficient
    efficient_needs_aligned_strides: bool = False  # the same, through is_aligned_for_sdpa
    # native/transformers/sdp_utils_cpp.h: normalize_unbatched_input, and supports_mqa
    fuses_unbatched_and_one_key_head: bool = False


_2_11 = Release(cudnn=91900, triton="3.6.0")
_2_12 = replace(
    _2_11,
    cudnn=92000,
    triton="3.7.1",
    large_workspace_majors=(9, 10, 12),
    unified_workspace=True,
    autocasts_rms_norm=True,
    cudnn_drops_sixteenths=True,
)
_2_13 = replace(_2_12, has_outer_product_kernel=True, efficient_needs_aligned_offsets=True)
_2_14 = replace(
    _2_13,
    cudnn=92400,
    triton="3.8.0",
    large_workspace_majors=(9, 10, 11, 12),
    cudnn_wide_head_majors=(9, 10),
    cudnn_trains_any_wide_head=False,
    cudnn_cannot_decode_majors=(10, 11),
    efficient_groups_queries=True,
    fuses_unbatched_and_one_key_head=True,
)
_2_15 = replace(
    _2_14,
    cuda="13.2",
    cudnn=92600,
    triton="3.9.0",
    caches_workspaces=False,
    has_compiled_topk=True,
    cudnn_cannot_decode_majors=(),
)
_2_16 = replace(
    _2_15,
    cudnn=92801,
    efficient_needs_aligned_strides=True,
    materializes_mean_gradient=False,
    splits_logistic_gradient=True,
)
RELEASES = {(2, 11): _2_11, (2, 12): _2_12, (2, 13): _2_13, (2, 14): _2_14, (2, 15): _2_15, (2, 16): _2_16}

current = _2_11
"""The release that this process predicts for. A process predicts one trial."""


def find_nearest_version(version: str) -> tuple[int, int]:
    """Return the key of RELEASES whose rules apply to `version`."""
    return max((known for known in RELEASES if known <= parse_release(version)), default=min(RELEASES))


def select(version: str) -> str | None:
    """Predict for a version such as 2.13 or 2.13.0+cpu. Returns a warning if the rules do not know it."""
    global current
    (major, minor), known = parse_release(version), find_nearest_version(version)
    current = RELEASES[known]
    if known == (major, minor):
        return None
    return (
        f"the rules do not know torch {major}.{minor}, so the kernels are those of {known[0]}.{known[1]}; "
        "for_torch names the version that will run on the GPU"
    )
