"""Rules for matrix products, and the other operators that call cuBLAS."""

import math
import os
from typing import Any

import torch
from torch import Tensor

from ..rounding import round_up
from . import releases
from .allocations import POINTER_BYTES, KernelAllocations, rule
from .blas_workspaces import BlasLibrary, allocate_workspace

# native/cuda/GroupedBlas.cpp, _grouped_mm_cuda: the cards on which bfloat16 has a CUTLASS kernel
_GROUPED_KERNEL_MAJORS = (9, 10)
# native/cuda/GroupMM.cu, bf16bf16_grouped_gemm_impl_sm90_sm100: three pointers, three 8-byte strides and three int32
# sizes for each group. It pads the pointers to an even number of groups, and the rule pads all.
_GROUP_ARGUMENT_BYTES = 60
# From traces: CUTLASS's workspace, which the same function allocates.
_CUTLASS_BYTES_PER_MULTIPROCESSOR = 512

# native/cuda/linalg/BatchLinearAlgebra.cpp, triangular_solve_kernel. The rule leaves out its other condition, that
# the matrices have at least 64 columns.
_MOST_SYSTEMS_SOLVED_IN_A_LOOP = 8


def _cublas_can_read(matrix: Tensor) -> bool:
    """Whether cuBLAS takes a matrix, or a batch of them, with no copy.

    native/cuda/cuBlasCommonArgs.h, prepare_matrix_for_cublas; native/cuda/Blas.cpp, prepare_batch_matrix_for_cublas.
    """
    rows, columns = matrix.shape[-2:]
    row_stride, column_stride = matrix.stride()[-2:]
    if matrix.dim() == 2 and (matrix.is_contiguous() or matrix.t().is_contiguous()):
        return True
    if matrix.dim() == 3:
        vectors = (row_stride == 1 and columns == 1) or (column_stride == 1 and rows == 1)
        if vectors or matrix.is_contiguous():
            return True
    column_major = row_stride == 1 and column_stride >= max(1, rows)
    row_major = column_stride == 1 and row_stride >= max(1, columns)
    return column_major or row_major


def _allocate_product(allocs: KernelAllocations, a: Tensor, b: Tensor, library: BlasLibrary) -> None:
    allocs.output()
    if a.numel() and b.numel():
        for matrix in (b, a):  # cuBLAS is column-major, and so takes them in this order
            if not _cublas_can_read(matrix):
                allocs.copy(matrix)
        allocate_workspace(allocs, library)


@rule("mm")
def _mm(allocs: KernelAllocations, a: Tensor, b: Tensor, *_: Any, **__: Any) -> None:
    _allocate_product(allocs, a, b, BlasLibrary.CUBLAS)


@rule("bmm")
def _bmm(allocs: KernelAllocations, a: Tensor, b: Tensor, *out_dtype: Any, **options: Any) -> None:
    """An outer product has a Triton kernel that allocates only its result: torch/_native/ops/bmm_outer_product."""
    has_triton_kernel = releases.current.has_outer_product_kernel and os.environ.get("TORCH_DISABLE_NATIVE_JIT") != "1"
    is_default_overload = not (out_dtype or options)
    if not (has_triton_kernel and is_default_overload and a.shape[-1] == 1 and not a.is_complex()):
        _allocate_product(allocs, a, b, BlasLibrary.CUBLAS)


@rule("addmm", "addmm_", "_addmm_activation", "baddbmm", "baddbmm_", "addbmm")
def _addmm(allocs: KernelAllocations, bias: Tensor, a: Tensor, b: Tensor, *_: Any, beta: float = 1, **__: Any) -> None:
    """cuBLASLt adds a linear layer's bias itself: native/cuda/Blas.cpp, isInputCompliesAddmmCudaLt."""
    bias_is_one_row = bias.squeeze().shape == b.shape[1:] and bias.is_contiguous()
    uses_cublaslt = b.dim() == 2 and beta == 1 and bias_is_one_row and min(b.shape) > 1
    _allocate_product(allocs, a, b, BlasLibrary.CUBLASLT if uses_cublaslt else BlasLibrary.CUBLAS)


@rule("mv", "addmv", "dot", "vdot")
def _mv(allocs: KernelAllocations, *_: Any, **__: Any) -> None:
    allocs.output()
    allocate_workspace(allocs)


@rule("_grouped_mm")
def _grouped_mm(
    allocs: KernelAllocations, a: Tensor, b: Tensor, offs: Tensor | None = None, *_: Any, **__: Any
) -> None:
    allocs.output()
    if allocs.gpu.capability[0] in _GROUPED_KERNEL_MAJORS and a.dtype == torch.bfloat16:
        groups = len(a if offs is None else offs)
        allocs.temporary(round_up(groups, 2) * _GROUP_ARGUMENT_BYTES)
        allocs.temporary(allocs.gpu.multiprocessors * _CUTLASS_BYTES_PER_MULTIPROCESSOR)
    else:
        allocate_workspace(allocs)  # the fallback is one `mm` for each group


@rule("linalg_solve_triangular")
def _solve_triangular(allocs: KernelAllocations, a: Tensor, b: Tensor, **_: Any) -> None:
    allocs.output()
    if not (a.is_contiguous() or a.mT.is_contiguous()):
        allocs.copy(a)
    systems = math.prod(b.shape[:-2])
    if systems > _MOST_SYSTEMS_SOLVED_IN_A_LOOP:
        for _operand in (a, b):  # the batched solver takes arrays of pointers
            allocs.temporary(systems * POINTER_BYTES)
    allocate_workspace(allocs)
