"""SignSGD, Lion and Adam with float32 state and arithmetic, whatever the weights' type.

torch's own optimizers keep bfloat16 state for bfloat16 weights, which would mix the effect of the state's
precision with that of the weights'.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch

Tensors = list[torch.Tensor]


class _Float32Optimizer(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[torch.Tensor], lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "step": 0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if not (parameters := [p for p in group["params"] if p.grad is not None]):
                continue
            group["step"] += 1
            weights = [p.float() for p in parameters]  # no copy for float32 weights, which change in place
            self._update(parameters, weights, [p.grad.float() for p in parameters], group)
            if any(p.dtype != torch.float32 for p in parameters):
                torch._foreach_copy_(parameters, weights)

    def _update(self, parameters: Tensors, weights: Tensors, gradients: Tensors, group: dict[str, Any]) -> None:
        raise NotImplementedError

    def _moments(self, parameters: Tensors, name: str) -> Tensors:
        for parameter in parameters:
            if name not in self.state[parameter]:
                self.state[parameter][name] = torch.zeros_like(parameter, dtype=torch.float32)
        return [self.state[parameter][name] for parameter in parameters]


def _follow_signs(weights: Tensors, directions: Iterable[torch.Tensor], group: dict[str, Any]) -> None:
    torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
    torch._foreach_add_(weights, torch._foreach_sign(list(directions)), alpha=-group["lr"])


class SignSGD(_Float32Optimizer):
    def _update(self, parameters: Tensors, weights: Tensors, gradients: Tensors, group: dict[str, Any]) -> None:
        _follow_signs(weights, gradients, group)


class Lion(_Float32Optimizer):
    """arXiv 2302.06675, with betas 0.9 and 0.99."""

    def _update(self, parameters: Tensors, weights: Tensors, gradients: Tensors, group: dict[str, Any]) -> None:
        momenta = self._moments(parameters, "momentum")
        _follow_signs(weights, torch._foreach_lerp(momenta, gradients, 0.1), group)
        torch._foreach_lerp_(momenta, gradients, 0.01)


class Adam(_Float32Optimizer):
    """With betas 0.9 and 0.999, and the decay added to the gradient as in `torch.optim.Adam`."""

    def _update(self, parameters: Tensors, weights: Tensors, gradients: Tensors, group: dict[str, Any]) -> None:
        means, squares = self._moments(parameters, "mean"), self._moments(parameters, "square")
        decayed = torch._foreach_add(gradients, weights, alpha=group["weight_decay"])
        torch._foreach_lerp_(means, decayed, 0.1)
        torch._foreach_mul_(squares, 0.999)
        torch._foreach_addcmul_(squares, decayed, decayed, 0.001)
        del decayed
        spreads = torch._foreach_sqrt(squares)
        torch._foreach_div_(spreads, math.sqrt(1 - 0.999 ** group["step"]))
        torch._foreach_add_(spreads, 1e-8)
        torch._foreach_addcdiv_(weights, means, spreads, -group["lr"] / (1 - 0.9 ** group["step"]))
