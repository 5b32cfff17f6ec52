"""The work of bitsandbytes' C library, by the operator that calls it. What its Python does is traced like any other."""

from typing import Any

from torch import Tensor

from .work import TENSOR_CORES, UNRULED, Kernel, Work, by_count, streamed, touched, width

_LAUNCHES = 3.0  # each call passes through the library's Python, and then through ctypes
_FEW_ROWS = 4  # up to these, the time goes with the size of the weights
_ROWS_OF_A_TILE = 16
# Quantising a row to int8 takes one block of 1,024 threads. Most of its time goes on their finding the row's largest
# element together, so each element beyond the first 1,024 costs a quarter as much.
_TIMED_ROW, _REST_OF_A_ROW = 1024, 0.25


def _as_square(rows: int, columns: int, depth: int) -> tuple[float, float]:
    """The 4-bit products that were timed have square weights."""
    if rows <= _FEW_ROWS:
        return rows, (columns * depth) ** 0.5
    # Each tile of the output walks the whole depth, so fewer columns save time only while tiles wait their turn.
    return max(rows * columns / depth, min(rows, _ROWS_OF_A_TILE)), depth


def finding_outliers(large: Tensor) -> Work:
    """Beside marking them and their columns: asking if there are any, listing the columns, and zeroing those."""
    small = (streamed(0),) * 6
    return Work((by_count("reduce", large, touched(large)), *small), 1 + len(small))


def library_work(operator: str, functions: list[str], args: Any, made: Any) -> Work:
    """`functions` are those of the library that the operator called."""
    inputs = [each for each in args if isinstance(each, Tensor)]
    outputs = [each for each in (made if isinstance(made, tuple) else [made]) if isinstance(each, Tensor)]
    size = touched(*inputs, *outputs)
    name = operator.partition("::")[2].partition(".")[0]
    first, out = inputs[0], outputs[0] if outputs else inputs[-1]
    if name == "dequantize_4bit":
        kernel = Kernel("dequantize_4bit", (out.numel(),), bytes=size)
    elif name in ("gemm_4bit", "gemv_4bit"):
        rows, depth, columns = first.numel() // first.shape[-1], first.shape[-1], out.shape[-1]
        weights = depth * columns
        if any("dequantize" in each for each in functions):  # and then it called torch's own product
            kernel = Kernel("dequantize_4bit", (weights,), bytes=2.5 * weights)
        else:
            kernel = Kernel(
                "product_4bit", _as_square(rows, columns, depth), 1.0, size, 2.0 * rows * weights, TENSOR_CORES
            )
    elif name == "int8_linear_matmul":
        rows, (columns, depth) = first.numel() // first.shape[-1], inputs[1].shape
        kernel = Kernel("product_8bit", (rows, columns, depth), 1.0, size, 1.0 * rows * columns * depth, TENSOR_CORES)
    elif name == "int8_vectorwise_quant":
        as_timed = _TIMED_ROW + max(first.shape[-1] - _TIMED_ROW, 0) * _REST_OF_A_ROW
        kernel = Kernel("quantize_8bit", (first.numel() // first.shape[-1] * as_timed,), bytes=size)
    elif name == "int8_mm_dequant":
        kernel = Kernel("dequantize_8bit", (first.numel(),), bytes=size)
    elif name == "optimizer_update_8bit_blockwise":
        kernel = Kernel(f"adam_8bit{width(first)}", (first.numel(),), bytes=size)
    elif name in ("dequantize_blockwise", "optimizer_update_32bit"):
        kernel = streamed(size)
    else:
        kernel = Kernel(UNRULED, bytes=size)
    return Work((kernel,), _LAUNCHES)
