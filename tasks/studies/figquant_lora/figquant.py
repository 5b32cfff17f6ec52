"""FigQuant: 4-bit weights in groups of 128, with NF4's codebook refined for each matrix by k-means."""

import math
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

Mode = Literal["lowram", "figcache", "fast"]

GROUP = 128
ROUNDS = 8
NF4 = (
    *(-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0),
)


class Packed(NamedTuple):
    codes: torch.Tensor  # uint8: two indices a byte, the earlier in the low half
    scales: torch.Tensor  # float32: each group's largest magnitude
    codebook: torch.Tensor  # float32: 16 ascending values


def quantize(weight: torch.Tensor, rounds: int = ROUNDS) -> Packed:
    """With no rounds of refinement, this is NF4 at the same group size."""
    groups = F.pad(weight.detach().flatten().float(), (0, -weight.numel() % GROUP)).view(-1, GROUP)
    scales = groups.abs().amax(dim=1).clamp_min(1e-10)
    values = (groups / scales[:, None]).flatten()
    del groups
    codebook = torch.tensor(NF4, dtype=torch.float32, device=weight.device)
    if rounds:
        codebook = _refine(codebook, values, rounds)
    indices = torch.bucketize(values, _boundaries(codebook), out_int32=True).to(torch.uint8)
    return Packed(indices[0::2] | indices[1::2] << 4, scales, codebook)


def dequantize(packed: Packed, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    # One lookup a byte and no unpacking: the table holds each byte's two float32 values as one 64-bit word.
    pairs = torch.stack((packed.codebook.expand(16, 16), packed.codebook[:, None].expand(16, 16)), dim=-1)
    values = pairs.view(torch.int64).flatten().index_select(0, packed.codes.int()).view(torch.float32)
    return _rescale(values, packed.scales, shape, dtype)


def _rescale(values: torch.Tensor, scales: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Multiplies in float32 and rounds once, so that every mode sees the very same weights."""
    groups = values.view(-1, GROUP)
    return groups.mul_(scales[:, None]).to(dtype).flatten()[: math.prod(shape)].view(shape)


def _boundaries(codebook: torch.Tensor) -> torch.Tensor:
    return (codebook[:-1] + codebook[1:]) / 2


def _refine(codebook: torch.Tensor, values: torch.Tensor, rounds: int) -> torch.Tensor:
    """Exact k-means. A cluster is a run of the sorted values, so a round costs 15 binary searches, not a pass."""
    ordered = torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values
    sums = ordered.double().cumsum_(0)
    for _ in range(rounds):
        ends = F.pad(torch.searchsorted(ordered, _boundaries(codebook), right=True), (0, 1), value=len(ordered))
        counts = F.pad(ends, (1, 0)).diff()
        totals = F.pad(sums[(ends - 1).clamp_min(0)] * (ends > 0), (1, 0)).diff()
        codebook = torch.where(counts > 0, (totals / counts).float(), codebook)
    return codebook.scatter(0, codebook.abs().argmin(keepdim=True), 0.0)


class FigLinear(torch.nn.Linear):
    """A frozen linear layer whose `weight` holds the packed codes. It is a Linear so that peft can adapt it.

    `lowram` rebuilds the matrix for the forward pass and again for the backward pass. `figcache` also keeps the
    indices unpacked, and `fast` the whole matrix in float32; both leave the matrix they used to autograd.
    """

    scales: torch.Tensor
    codebook: torch.Tensor
    cached: torch.Tensor | None

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, mode: Mode = "lowram") -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self.mode, self.compute_dtype = mode, weight.dtype
        packed = quantize(weight)
        self.weight = torch.nn.Parameter(packed.codes, requires_grad=False)
        if bias is not None:
            self.bias = torch.nn.Parameter(bias.detach(), requires_grad=False)
        self.register_buffer("scales", packed.scales)
        self.register_buffer("codebook", packed.codebook)
        cached = None
        if mode == "figcache":
            cached = torch.stack((packed.codes & 15, packed.codes >> 4), dim=-1).flatten()
        elif mode == "fast":
            cached = dequantize(packed, weight.shape)
        self.register_buffer("cached", cached, persistent=False)

    def matrix(self, dtype: torch.dtype) -> torch.Tensor:
        shape = (self.out_features, self.in_features)
        if self.cached is None:
            return dequantize(Packed(self.weight, self.scales, self.codebook), shape, dtype)
        if self.mode == "figcache":
            return _rescale(self.codebook.index_select(0, self.cached.int()), self.scales, shape, dtype)
        return self.cached.to(dtype)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not input.is_floating_point():
            raise TypeError("this architecture casts activations to its weights' type, so it cannot use FigQuant")
        kind = "cpu" if input.is_cpu else "cuda"
        mixed = torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if mixed else self.compute_dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        if self.mode == "lowram":
            output = _Rebuilding.apply(input.to(dtype), bias, self)
        else:
            output = F.linear(input.to(dtype), self.matrix(dtype), bias)
        return output if mixed else output.to(input.dtype)


class _Rebuilding(torch.autograd.Function):
    """A linear map that keeps no tensor for the backward pass."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, bias: torch.Tensor | None, layer: FigLinear) -> torch.Tensor:
        ctx.layer = layer
        return F.linear(input, layer.matrix(input.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None, None]:
        for_input, for_bias, _ = ctx.needs_input_grad
        return (
            gradient @ ctx.layer.matrix(gradient.dtype) if for_input else None,
            gradient.reshape(-1, gradient.shape[-1]).sum(0) if for_bias else None,
            None,
        )
