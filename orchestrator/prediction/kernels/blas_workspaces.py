"""The sizes and lifetimes of the cuBLAS and cuBLASLt workspaces: cuda/CublasHandlePool.cpp."""

import os
import re
from enum import IntEnum

from ...protocol.cards import GpuSpec
from ...units import MIB
from . import releases
from .allocations import KernelAllocations

# parseChosenWorkspaceSize
_CUBLAS_LARGE_BYTES = 32 * MIB
_CUBLAS_DEFAULT_BYTES = 8 * MIB + 128 * 1024
# parseCUDABlasLtWorkspaceSize
_CUBLASLT_DEFAULT_KIB = 1024


class BlasLibrary(IntEnum):
    CUBLAS = 0
    CUBLASLT = 1


size_overrides: dict[BlasLibrary, int] = {}
"""Sizes in bytes that the task has set through `torch.backends.cuda`. They take precedence over the environment."""


def get_workspace_bytes(library: BlasLibrary, gpu: GpuSpec) -> int:
    if library is BlasLibrary.CUBLASLT:
        size = size_overrides.get(library, int(os.environ.get("CUBLASLT_WORKSPACE_SIZE", _CUBLASLT_DEFAULT_KIB)) * 1024)
        return min(size, get_workspace_bytes(BlasLibrary.CUBLAS, gpu)) if _is_unified() else size
    if library in size_overrides:
        return size_overrides[library]
    if pairs := re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")):
        return sum(int(kib) * 1024 * int(count) for kib, count in pairs)
    is_large = gpu.capability[0] in releases.current.large_workspace_majors
    return _CUBLAS_LARGE_BYTES if is_large else _CUBLAS_DEFAULT_BYTES


def allocate_workspace(allocs: KernelAllocations, library: BlasLibrary = BlasLibrary.CUBLAS) -> None:
    """Record the workspace allocations of one call into `library`."""
    if not _is_cached():
        allocs.allocate_call_workspace(get_workspace_bytes(library, allocs.gpu))
        return
    # cuBLASLt's handle is cuBLAS's, and getting it allocates cuBLAS's workspace.
    allocs.allocate_cached_workspace(BlasLibrary.CUBLAS, get_workspace_bytes(BlasLibrary.CUBLAS, allocs.gpu))
    if library is BlasLibrary.CUBLASLT and not _is_unified():
        allocs.allocate_cached_workspace(library, get_workspace_bytes(library, allocs.gpu))


def _is_cached() -> bool:
    """Return whether a workspace outlives its call: isCUDABlasWorkspaceCachingEnabled."""
    return releases.current.caches_workspaces or os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") == "1"


def _is_unified() -> bool:
    """Return whether cuBLASLt uses cuBLAS's cached workspace: unified_cublas_and_lt_workspaces."""
    setting = os.environ.get("TORCH_CUBLASLT_UNIFIED_WORKSPACE")
    return _is_cached() and (setting == "1" or (releases.current.unified_workspace and setting != "0"))
