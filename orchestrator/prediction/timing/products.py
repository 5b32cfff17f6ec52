"""The work of operators that are mostly arithmetic: matrix products, attention and convolutions."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .work import FLOAT32_CORES, TENSOR_CORES, TF32_CORES, Kernel, Work, rule, touched, width

# What measure/kernel_benchmarks.py holds fixed.
_BATCHES = _GROUPS = _IMAGES = 32
_HEADS, _DECODING_HEADS, _DECODING_HEAD_DIM = 16, 8, 128
_SHORTEST, _LONGEST, _MOST_TOKENS = 512, 8192, 16384
_FEWEST_QUERIES = 16  # with fewer, attention only reads the keys and the values
# The host's share, in ordinary operators: cuBLAS and cuDNN choose a kernel at each call.
_PRODUCT_LAUNCHES, _CUDNN_LAUNCHES = 1.5, 4.0


def _cores(x: Tensor) -> str:
    if x.itemsize <= 2:
        return TENSOR_CORES
    return TF32_CORES if torch.backends.cuda.matmul.fp32_precision == "tf32" else FLOAT32_CORES


def product(a: Tensor, rows: int, columns: int, depth: int, batches: int = 1) -> Kernel:
    flops = 2.0 * batches * rows * columns * depth
    size = a.itemsize * batches * (rows * depth + depth * columns + rows * columns)
    cores = _cores(a)
    if batches > 1:
        # The kernel that was timed has a fixed number of batches, so the others become rows.
        coordinates = (min(rows, columns), max(rows, columns), depth)
        return Kernel(f"batched{width(a)}", coordinates, batches / _BATCHES, size, flops, cores)
    table = "product_tf32" if cores == TF32_CORES else f"product{width(a)}"
    return Kernel(table, (rows, columns, depth), 1.0, size, flops, cores)


@rule("mm bmm _int_mm _scaled_mm")
def _product(outputs: list[Tensor], a: Tensor, b: Tensor, *_: Any, **__: Any) -> Work:
    kernel = product(a, a.shape[-2], b.shape[-1], a.shape[-1], math.prod(a.shape[:-2]))
    return Work((kernel,), _PRODUCT_LAUNCHES)


@rule("addmm addmm_ baddbmm _addmm_activation")
def _product_with_bias(outputs: list[Tensor], bias: Tensor, a: Tensor, b: Tensor, *_: Any, **__: Any) -> Work | Kernel:
    return _product(outputs, a, b)


@rule("_grouped_mm")
def _grouped(outputs: list[Tensor], a: Tensor, b: Tensor, *_: Any, **__: Any) -> Work:
    """Tokens are taken to be spread evenly, and an expert that gets none is not read."""
    if b.dim() == 3:
        groups, tokens, side = b.shape[0], math.prod(a.shape[:-1]), math.sqrt(b.shape[1] * b.shape[2])
    else:  # the weights' gradient
        groups, tokens, side = outputs[0].shape[0], a.shape[-1], math.sqrt(a.shape[-2] * b.shape[-1])
    used = groups * (1 - (1 - 1 / groups) ** tokens)
    size, flops = a.itemsize * (used * side**2 + 2 * tokens * side), 2 * tokens * side**2
    return Work((Kernel("grouped", (tokens / used, side), used / _GROUPS, size, flops, TENSOR_CORES),), 3)


def _as_timed(tokens: float, length: float) -> tuple[tuple[float, float], float]:
    """The nearest place in an attention table, and how many times the work that was timed there this is."""
    timed_length = min(max(length, _SHORTEST), _LONGEST)
    # A token's work grows with the length, though a short sequence's is partly fixed.
    tokens *= (length / timed_length) ** (1 if length > timed_length else 0.5)
    # The table's low end is one whole sequence, however few tokens its axis names.
    timed_tokens = min(max(tokens, timed_length), _MOST_TOKENS)
    position = math.log(timed_tokens / timed_length) / math.log(_MOST_TOKENS / timed_length)
    share = tokens / timed_tokens
    # With fewer heads than were timed, part of the card lies idle.
    return (_SHORTEST * (_MOST_TOKENS / _SHORTEST) ** position, timed_length), max(share, math.sqrt(share))


def _attention(kind: str, backward: bool, q: Tensor, k: Tensor, masked: bool, causal: bool) -> Work:
    """The kernels that were timed have as many queries as keys, and are causal unless they are masked."""
    sequences, heads, queries, head_dim = q.shape
    keys, slowdown = k.shape[2], 1 if q.itemsize <= 2 else 4
    size = 2 * touched(q, k) * (2 if backward else 1)
    if queries < _FEWEST_QUERIES and not backward:
        as_timed = touched(k) / (2 * _DECODING_HEADS * _DECODING_HEAD_DIM * keys)
        kernel = Kernel(f"{kind}_decode", (as_timed, keys), bytes=size)
    else:
        length = math.sqrt(queries * keys)
        table = kind + "_masked" * masked + "_backward" * backward
        coordinates, share = _as_timed(sequences * heads / _HEADS * length, length)
        flops = 4 * sequences * heads * queries * keys * head_dim * (0.5 if causal else 1) * (2.5 if backward else 1)
        # A causal kernel also computes the tiles on the diagonal whole.
        scale = 1 if causal or masked else 2 * length / (length + 256)
        kernel = Kernel(table, (head_dim, *coordinates), share * scale * slowdown, size, flops, TENSOR_CORES)
    return Work((kernel,), _CUDNN_LAUNCHES if kind == "cudnn" else 2)


def _attention_call(kind: str, backward: bool, outputs: list[Tensor], *args: Any, **kwargs: Any) -> Work:
    name = f"_scaled_dot_product_{kind}_attention" + "_backward" * backward
    names = (each.name for each in getattr(torch.ops.aten, name).default._schema.arguments)
    given = dict(zip(names, args, strict=False)) | kwargs
    masked = given.get("attn_bias") is not None
    return _attention(kind, backward, given["query"], given["key"], masked, given.get("is_causal", False))


for _kind in ("cudnn", "flash", "efficient"):
    rule(f"_scaled_dot_product_{_kind}_attention")(partial(_attention_call, _kind, False))
    rule(f"_scaled_dot_product_{_kind}_attention_backward")(partial(_attention_call, _kind, True))


def _convolution(x: Tensor, weight: Tensor, y: Tensor, transposed: bool) -> Kernel:
    """As the square convolution between equal numbers of channels that has as many weights and does as much."""
    taps = math.prod(weight.shape[2:])
    narrow = x if transposed else y
    positions = narrow.numel() // narrow.shape[1]
    side, channels = (1 if taps == 1 else 3), math.sqrt(weight.shape[0] * weight.shape[1])
    channels = max(channels, math.sqrt(x.shape[1] * y.shape[1]) / 2)  # a depthwise one is bound by its activations
    coordinates = (side, channels, math.sqrt(positions / _IMAGES))
    flops, cores = 2.0 * positions * weight.numel(), TENSOR_CORES if x.itemsize <= 2 else TF32_CORES
    scale = max(weight.numel() / (side * channels) ** 2, 1.0)
    return Kernel(f"convolution{width(x)}", coordinates, scale, touched(x, weight, y), flops, cores)


@rule("convolution")
def _convolve(outputs: list[Tensor], x: Tensor, weight: Tensor, *args: Any) -> Work:
    return Work((_convolution(x, weight, outputs[0], args[4]),), _CUDNN_LAUNCHES)


@rule("convolution_backward")
def _convolve_backward(outputs: list[Tensor], gradient: Tensor, x: Tensor, weight: Tensor, *args: Any) -> Work:
    wanted = sum(args[-1][:2])
    return Work((_convolution(x, weight, gradient, args[4]),) * wanted, _CUDNN_LAUNCHES * wanted)
