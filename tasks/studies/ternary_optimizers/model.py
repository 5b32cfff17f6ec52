"""A small causal transformer over bytes, whose block matrices are ternary in the forward pass."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import nn

Scale = Literal["group", "element"]

GROUP = 32
BYTES = 256


def ternarize(weight: torch.Tensor, scale: Scale) -> torch.Tensor:
    """A weight above half of its group's mean magnitude keeps its sign, and the others become zero.

    `group` gives the survivors that mean magnitude. `element` leaves them their own, so it is sparse but not ternary.
    """
    groups = weight.unflatten(-1, (-1, GROUP))
    sizes = groups.abs()
    mean = sizes.mean(dim=-1, keepdim=True)
    return ((groups.sign() * mean if scale == "group" else groups) * (sizes > mean / 2)).flatten(-2)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, scale: Scale) -> torch.Tensor:
        return ternarize(weight, scale)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class TernaryLinear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, scale: Scale) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.scale = scale

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return F.linear(input, _StraightThrough.apply(self.weight, self.scale))


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, scale: Scale) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, eps=1e-6), nn.RMSNorm(width, eps=1e-6)
        self.qkv, self.out = TernaryLinear(width, 3 * width, scale), TernaryLinear(width, width, scale)
        self.up, self.down = TernaryLinear(width, 4 * width, scale), TernaryLinear(4 * width, width, scale)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class ByteModel(nn.Module):
    """Its initial weights depend on the sizes and on `seed` alone."""

    def __init__(self, width: int, layers: int, heads: int, positions: int, scale: Scale, seed: int) -> None:
        super().__init__()
        self.bytes, self.positions = nn.Embedding(BYTES, width), nn.Embedding(positions, width)
        self.blocks = nn.Sequential(*(_Block(width, heads, scale) for _ in range(layers)))
        self.norm, self.head = nn.RMSNorm(width, eps=1e-6), nn.Linear(width, BYTES, bias=False)
        generator = torch.Generator().manual_seed(seed)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02, generator=generator)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The mean loss, in nats, of each byte but the first given those before it."""
        inputs, targets = windows[:, :-1], windows[:, 1:]
        x = self.bytes(inputs) + self.positions.weight[: inputs.shape[1]]
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
