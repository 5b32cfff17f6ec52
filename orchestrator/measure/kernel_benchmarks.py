"""Times single kernels on a real GPU, for predictions to look up. No model is run.

Each table is a grid of kernel times. prediction/timing/work.py says which table an operator goes by, and what its
coordinates are.
"""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Run = Callable[[], object]
Table = tuple[str, Sequence[Sequence[int]], Callable[..., Run]]
"""Its name, its axes, and a function that sets up the kernel for one point of the grid."""

_ELEMENTS = [2**power for power in (10, 16, 18, 20, 22, 23, 24, 25, 26, 28)]
_SIDES = [1, 16, 64, 256, 1024, 2048, 4096, 16384]
_ROW = 1024
_REPEATS = 3
_SUSTAINED_SECONDS = 1.5
_HALF = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
_FLOATS = {2: _HALF, 4: torch.float32}
_ATTENTION = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_HEADS = 16


def _random(*shape: int, dtype: torch.dtype = _HALF) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def _elementwise() -> Iterator[Table]:
    def over(operate: Callable[[Tensor, Tensor], object], dtype: torch.dtype, count: int) -> Run:
        return partial(operate, *(_random(count // _ROW, _ROW, dtype=dtype) for _ in range(2)))

    def halves(x: Tensor, y: Tensor) -> Tensor:
        heads = x.view(1, -1, 8, 128).transpose(1, 2)
        return torch.cat([heads[..., 64:], heads[..., :64]], -1)

    operations: dict[str, Callable[[Tensor, Tensor], object]] = {
        "stream": torch.add,
        "broadcast": lambda x, y: x * y[:, :1],
        "strided": lambda x, y: x.view(-1, 8, 128).transpose(0, 1).contiguous(),
        "cat": halves,
        "reduce": lambda x, y: x.mean(-1),
        "reduce_columns": lambda x, y: x.sum(0),
        "norm": lambda x, y: functional.layer_norm(x, (_ROW,), y[0], y[0]),
        "gather": lambda x, y: x[torch.arange(len(x), device="cuda")],
    }
    for size, dtype in _FLOATS.items():
        yield from ((f"{name}{size}", [_ELEMENTS], partial(over, f, dtype)) for name, f in operations.items())
        other = _FLOATS[6 - size]
        yield f"cast{size}", [_ELEMENTS], partial(over, lambda x, y, dtype=dtype: x.to(dtype), other)  # type: ignore[misc]


def _softmaxes() -> Iterator[Table]:
    def forward(dtype: torch.dtype, count: int, row: int) -> Run:
        return partial(torch.softmax, _random(max(count // row, 1), row, dtype=dtype), -1)

    def backward(dtype: torch.dtype, count: int, row: int) -> Run:
        x, y = (_random(max(count // row, 1), row, dtype=dtype) for _ in range(2))
        return partial(torch._log_softmax_backward_data, x, y, -1, dtype)

    axes = [[2**18, 2**22, 2**25, 2**28], [64, 512, 2048, 8192, 32768, 131072]]
    for size, dtype in _FLOATS.items():
        yield f"softmax{size}", axes, partial(forward, dtype)
        yield f"softmax_backward{size}", axes, partial(backward, dtype)


def _linear(dtype: torch.dtype, rows: int, columns: int, depth: int) -> Run:
    """Several weights take turns, as a model's do, so that none stays in the cache."""
    count = min(max(2**27 // (columns * depth * dtype.itemsize), 1), _REPEATS + 1)
    weights = itertools.cycle([_random(columns, depth, dtype=dtype).mul_(0.02) for _ in range(count)])
    x = _random(rows, depth, dtype=dtype)
    return lambda: functional.linear(x, next(weights))


def _products() -> Iterator[Table]:
    def with_tf32(*sides: int) -> Run:
        product = _linear(torch.float32, *sides)

        def run() -> None:
            torch.set_float32_matmul_precision("high")
            product()
            torch.set_float32_matmul_precision("highest")

        return run

    def grouped(rows: int, side: int) -> Run:
        x, weights = _random(rows * 32, side), _random(32, side, side).mul_(0.02).transpose(1, 2)
        return partial(torch._grouped_mm, x, weights, torch.arange(1, 33, dtype=torch.int32, device="cuda") * rows)

    def batched(dtype: torch.dtype, rows: int, columns: int, depth: int) -> Run:
        return partial(torch.bmm, _random(32, rows, depth, dtype=dtype), _random(32, depth, columns, dtype=dtype))

    yield "product2", [_SIDES, _SIDES[1:], _SIDES[1:]], partial(_linear, _HALF)
    coarse = [[1, 16, 256, 2048, 8192], *[[16, 256, 2048, 8192]] * 2]
    yield "product4", coarse, partial(_linear, torch.float32)
    yield "product_tf32", coarse, with_tf32
    for size, dtype in _FLOATS.items():
        yield f"batched{size}", [[1, 64, 512, 2048], *[[64, 512, 2048]] * 2], partial(batched, dtype)
    yield "grouped", [[1, 16, 128, 1024, 4096], [512, 1024, 2048, 4096]], grouped


def _attention(kind: str, backward: bool, masked: bool, head_dim: int, tokens: int, length: int) -> Run:
    shape = (max(tokens // length, 1), length, _HEADS, head_dim)
    q, k, v = (_random(*shape).transpose(1, 2).requires_grad_(backward) for _ in range(3))
    mask = _random(shape[0], 1, length, length) if masked else None

    def forward() -> Tensor:
        with sdpa_kernel(_ATTENTION[kind]):
            return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=not masked)

    out = forward()
    return (
        partial(torch.autograd.grad, out, (q, k, v), torch.randn_like(out), retain_graph=True) if backward else forward
    )


def _decoding(kind: str, sequences: int, keys: int) -> Run:
    q, k, v = _random(sequences, 8, 1, 128), *(_random(sequences, 8, keys, 128) for _ in range(2))

    def run() -> None:
        with sdpa_kernel(_ATTENTION[kind]):
            functional.scaled_dot_product_attention(q, k, v)

    return run


def _attentions() -> Iterator[Table]:
    axes = [[64, 128, 256], [512, 16384], [512, 2048, 8192]]
    for kind in _ATTENTION:
        yield f"{kind}_decode", [[1, 8, 64], [128, 1024, 8192]], partial(_decoding, kind)
        for backward, masked in itertools.product((False, True), (False, True) if kind != "flash" else (False,)):
            name = kind + "_masked" * masked + "_backward" * backward
            yield name, axes, partial(_attention, kind, backward, masked)


def _convolutions() -> Iterator[Table]:
    def convolve(dtype: torch.dtype, side: int, channels: int, pixels: int) -> Run:
        x, weight = (
            _random(32, channels, pixels, pixels, dtype=dtype),
            _random(channels, channels, side, side, dtype=dtype),
        )
        return partial(functional.conv2d, x, weight, padding=side // 2)

    def normalise(dtype: torch.dtype, count: int) -> Run:
        x, weight = _random(max(count // 2**16, 2), 64, 32, 32, dtype=dtype), _random(64, dtype=torch.float32)
        return partial(functional.batch_norm, x, None, None, weight, weight, training=True)

    for size, dtype in _FLOATS.items():
        yield f"convolution{size}", [[1, 3], [64, 256, 1024], [8, 32, 64]], partial(convolve, dtype)
        yield f"batch_norm{size}", [_ELEMENTS[2:]], partial(normalise, dtype)


def _optimizers() -> Iterator[Table]:
    def updating(make: Callable[..., Any], dtype: torch.dtype, tensors: int, count: int) -> Run:
        parameters = [torch.nn.Parameter(_random(count // tensors, dtype=dtype)) for _ in range(tensors)]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        step: Run = make(parameters).step
        step()
        return step

    def listed(dtype: torch.dtype, count: int) -> Run:
        return partial(torch._foreach_add_, *([_random(count // 16, dtype=dtype) for _ in range(16)] for _ in range(2)))

    for size, dtype in _FLOATS.items():
        yield f"foreach{size}", [_ELEMENTS], partial(listed, dtype)
        yield f"fused_adam{size}", [_ELEMENTS], partial(updating, partial(torch.optim.AdamW, fused=True), dtype, 16)
        if bnb := sys.modules.get("bitsandbytes"):
            yield f"adam_8bit{size}", [_ELEMENTS[1:]], partial(updating, bnb.optim.AdamW8bit, dtype, 1)


def _bitsandbytes() -> Iterator[Table]:
    import bitsandbytes as bnb

    kernels, operators = bnb.functional, torch.ops.bitsandbytes

    def unpack(count: int) -> Run:
        return partial(kernels.dequantize_4bit, *kernels.quantize_4bit(_random(count // _ROW, _ROW), quant_type="nf4"))

    def product_4bit(rows: int, side: int) -> Run:
        packed, state = kernels.quantize_4bit(_random(side, side), quant_type="nf4")
        kernel = sys.modules["bitsandbytes.backends.cuda.ops"]._gemm_4bit_kernel_impl
        return partial(kernel, _random(rows, side), packed, state.shape, state.absmax, state.blocksize, "nf4")

    def product_8bit(rows: int, columns: int, depth: int) -> Run:
        a, b = (_random(count, depth).mul_(30).to(torch.int8) for count in (rows, columns))
        return partial(operators.int8_linear_matmul, a, b)

    def quantise(count: int) -> Run:
        return partial(operators.int8_vectorwise_quant, _random(count // _ROW, _ROW, dtype=torch.float16))

    def rescale(count: int) -> Run:
        sums = torch.ones(count // _ROW, _ROW, dtype=torch.int32, device="cuda")
        return partial(operators.int8_mm_dequant, sums, *(_random(n, dtype=torch.float32) for n in sums.shape))

    yield "dequantize_4bit", [_ELEMENTS], unpack
    yield "product_4bit", [[1, 4, 16, 64, 256, 1024], [512, 2048, 4096, 8192]], product_4bit
    yield "product_8bit", [[1, 16, 256, 2048, 8192], *[[256, 2048, 8192]] * 2], product_8bit
    yield "quantize_8bit", [_ELEMENTS], quantise
    yield "dequantize_8bit", [_ELEMENTS], rescale


def _microseconds(axes: Sequence[Sequence[int]], set_up: Callable[..., Run]) -> list[float | None]:
    """Kernel time at each point of the grid, the last axis changing fastest. None where the card cannot run it."""
    ran = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for point in itertools.product(*axes):
            try:
                (run := set_up(*point))()
            except (
                RuntimeError,
                AttributeError,
            ):  # no such kernel, on this card or in this library; or too little memory
                ran.append(False)
                continue
            torch.cuda._sleep(1)  # its kernel marks where the timed ones begin and end
            for _ in range(_REPEATS):
                run()
            torch.cuda._sleep(1)
            ran.append(True)
            del run
        torch.cuda.synchronize()
    events = (e for e in profile.profiler.kineto_results.events() if e.device_type() == torch.autograd.DeviceType.CUDA)
    stretches = [0.0]
    for event in sorted(events, key=lambda event: event.start_ns()):
        if "spin_kernel" in event.name():
            stretches.append(0.0)
        elif not event.is_user_annotation():
            stretches[-1] += event.duration_ns() / 1e3 / _REPEATS
    if len(stretches) != 2 * sum(ran) + 1:
        raise RuntimeError("the profiler lost some kernels")
    timed = iter(stretches[1::2])
    return [float(f"{next(timed):.4g}") if did_run else None for did_run in ran]


def _sustained_flops() -> float:
    """Over a long step a card reaches its power limit, and slows down."""
    product, rates = _linear(_HALF, 8192, 8192, 4096), []
    ends_at = time.perf_counter() + _SUSTAINED_SECONDS
    while (began := time.perf_counter()) < ends_at:
        for _ in range(20):
            product()
        torch.cuda.synchronize()
        rates.append(20 * 2 * 8192 * 8192 * 4096 / (time.perf_counter() - began))
    return float(f"{statistics.median(rates[len(rates) // 2 :]):.4g}")


def _launch_seconds() -> float:
    tiny, samples = torch.zeros(8, device="cuda"), []
    for _ in range(9):
        began = time.perf_counter()
        sums = [tiny + tiny for _ in range(500)]
        del sums
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - began) / 500)
    return float(f"{min(samples):.3g}")


def calibrate() -> dict[str, Any]:
    launch_s, tables = _launch_seconds(), {}  # before the profiler, which slows every later launch
    for group in (_bitsandbytes, _elementwise, _softmaxes, _products, _attentions, _convolutions, _optimizers):
        for name, axes, set_up in group():
            print(f"timing {name}", file=sys.stderr)
            tables[name] = {"axes": axes, "microseconds": _microseconds(axes, set_up)}
    found = {"gpu_name": torch.cuda.get_device_name(), "torch": torch.__version__, "launch_s": launch_s}
    return found | {"sustained_flops": _sustained_flops(), "tables": tables}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(calibrate()))
