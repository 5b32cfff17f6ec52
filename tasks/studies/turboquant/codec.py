"""TurboQuant (arXiv 2504.19874): a random rotation, a Lloyd-Max codebook, and for keys a 1-bit QJL residual.

A vector of d coordinates becomes one row of bytes: d codes of `bits` each, then its float16 norms.
"""

import functools
import math
from itertools import pairwise
from statistics import NormalDist

import torch
import torch.nn.functional as F

_LLOYD_ROUNDS = 500


@functools.cache
def centroids(bits: int) -> tuple[float, ...]:
    """The 2**bits levels that give a standard normal value the least squared error."""
    normal, count = NormalDist(), 2**bits
    levels = [normal.inv_cdf((index + 0.5) / count) for index in range(count)]
    for _ in range(_LLOYD_ROUNDS):
        edges = [-math.inf, *((a + b) / 2 for a, b in pairwise(levels)), math.inf]
        levels = [(normal.pdf(a) - normal.pdf(b)) / (normal.cdf(b) - normal.cdf(a)) for a, b in pairwise(edges)]
    return tuple(levels)


class Codec:
    """Codes vectors of `size` coordinates at 1 to 4 bits each.

    Without `unbiased` it minimises the squared error. With it, one of the bits holds the signs of a random projection
    of the residual, and the decoded vector's inner product with any other is right on average.
    """

    def __init__(self, size: int, bits: int, unbiased: bool, device: torch.device | str = "cpu", seed: int = 0) -> None:
        if size % 8 or not 1 <= bits <= 4:
            raise ValueError(f"TurboQuant needs 1 to 4 bits and a head size divisible by 8, not {bits} and {size}")
        self._size, self._bits, self._unbiased = size, bits, unbiased
        generator = torch.Generator().manual_seed(seed)
        gaussian, sketch = torch.randn(2, size, size, generator=generator, dtype=torch.float32, device="cpu")
        q, r = torch.linalg.qr(gaussian)
        levels = torch.tensor(centroids(bits - unbiased), dtype=torch.float32, device="cpu") / math.sqrt(size)
        self._rotation = (q * r.diagonal().sign()).to(device)
        self._sketch = sketch.clone().to(device)
        self._boundaries = ((levels[:-1] + levels[1:]) / 2).to(device)
        # Both are looked up by the whole code, whose highest bit is the sign if there is one.
        self._levels = levels.repeat(1 + unbiased).to(device)
        signs = torch.tensor([-1.0, 1.0], dtype=torch.float32, device="cpu") * math.sqrt(math.pi / 2) / size
        self._signs = signs.repeat_interleave(len(levels)).to(device)
        self._shifts = torch.arange(0, 8 * bits, bits, dtype=torch.int32, device=device)

    def encode(self, vectors: torch.Tensor) -> torch.Tensor:
        vectors = vectors.float()
        norms = vectors.norm(dim=-1, keepdim=True)
        codes = torch.bucketize(vectors @ self._rotation.T / norms.clamp_min(1e-20), self._boundaries, out_int32=True)
        norms = _half(norms)
        if self._unbiased:
            residual = vectors - _look_up(self._levels, codes) @ self._rotation * norms
            codes.add_(residual @ self._sketch.T >= 0, alpha=1 << (self._bits - 1))
            norms = torch.cat((norms, _half(residual.norm(dim=-1, keepdim=True))), dim=-1)
        return torch.cat((self._pack(codes), norms.view(torch.uint8)), dim=-1)

    def decode(self, rows: torch.Tensor) -> torch.Tensor:
        """The vectors, in float32."""
        split = self._size * self._bits // 8
        codes = self._unpack(rows[..., :split])
        norms = rows[..., split:].clone(memory_format=torch.contiguous_format).view(torch.float16)
        vectors = (_look_up(self._levels, codes) @ self._rotation).mul_(norms[..., :1])
        if self._unbiased:
            vectors.addcmul_(_look_up(self._signs, codes) @ self._sketch, norms[..., 1:])
        return vectors

    def _pack(self, codes: torch.Tensor) -> torch.Tensor:
        """Eight codes fill exactly `bits` bytes: the low ones of a little-endian word."""
        words = (codes.unflatten(-1, (-1, 8)) << self._shifts).sum(dim=-1, keepdim=True, dtype=torch.int32)
        return words.view(torch.uint8)[..., : self._bits].flatten(-2)

    def _unpack(self, data: torch.Tensor) -> torch.Tensor:
        words = F.pad(data.unflatten(-1, (-1, self._bits)), (0, 4 - self._bits)).contiguous().view(torch.int32)
        return (words >> self._shifts).bitwise_and_(2**self._bits - 1).flatten(-2)


@functools.cache
def shared_codec(size: int, bits: int, unbiased: bool, device: torch.device) -> Codec:
    """One codec serves every layer and every cache. Its matrices follow the process's seed."""
    return Codec(size, bits, unbiased, device, torch.initial_seed())


def _look_up(table: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, codes.flatten()).view(codes.shape)


def _half(norms: torch.Tensor) -> torch.Tensor:
    return norms.clamp_max(torch.finfo(torch.float16).max).half()
