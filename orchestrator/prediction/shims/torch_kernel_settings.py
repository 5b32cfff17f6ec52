"""Global torch settings that change what a kernel allocates: BLAS workspace sizes and deterministic mode."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..kernels import blas_workspaces
from ..kernels.blas_workspaces import BlasLibrary
from ..kernels.traced_gpu import TracedGpu
from .patching import replace, wrap

_BINDING_NAMES = {BlasLibrary.CUBLAS: "CublasWorkspaceSize", BlasLibrary.CUBLASLT: "CublasLtWorkspaceSize"}


def install(gpu: TracedGpu, clear_caches: Callable[[], None]) -> None:
    """`clear_caches` discards the kernel allocations that were computed under the previous settings."""

    def get_size(library: BlasLibrary) -> int:
        return gpu.ask(partial(blas_workspaces.get_workspace_bytes, library))

    def set_size(library: BlasLibrary, size: int) -> None:
        if size < 0:
            raise RuntimeError(f"{library.name} workspace size must be non-negative, got {size}")
        blas_workspaces.size_overrides[library] = size
        clear_caches()

    def reset_size(library: BlasLibrary) -> None:
        blas_workspaces.size_overrides.pop(library, None)
        clear_caches()

    def set_deterministic(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        clear_caches()

    for library, name in _BINDING_NAMES.items():
        for verb, function in (("get", get_size), ("set", set_size), ("reset", reset_size)):
            # Only CUDA builds of torch 2.13 and later have these bindings.
            replace(f"torch._C:_cuda_{verb}{name}", partial(function, library), required=False)
    wrap("torch._C:_set_deterministic_algorithms", set_deterministic)
