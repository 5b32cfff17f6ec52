"""Derivative formulas that allocate otherwise in the predicted release, or on a GPU, than they would when traced.

The originals are in torch/csrc/autograd/FunctionsManual.cpp.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.autograd import forward_ad

from . import releases

_MEAN_REDUCTION = 1  # at::Reduction::Mean


def get_autograd_kernels() -> dict[str, Callable[..., Tensor]]:
    """Return replacement autograd kernels by aten overload. Each takes the operator, and then its arguments."""
    kernels: dict[str, Callable[..., Tensor]] = {"binary_cross_entropy_with_logits": _compute_logistic_loss}
    installed = releases.RELEASES[releases.find_nearest_version(torch.__version__)]
    if installed.materializes_mean_gradient != releases.current.materializes_mean_gradient:
        kernels |= dict.fromkeys(("mean", "mean.dim"), _compute_mean)
    return kernels


def _uses_plain_autograd(x: Tensor) -> bool:
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return x.requires_grad and torch.is_grad_enabled() and not is_transformed


def _call_original(operator: Any, *args: Any, **kwargs: Any) -> Tensor:
    return operator._op_dk(DispatchKey.AutogradCPU, *args, **kwargs)  # that kernel serves every device


def _compute_mean(operator: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if _uses_plain_autograd(x):
        return _Mean.apply(x, operator, args, kwargs)
    return _call_original(operator, x, *args, **kwargs)


class _Mean(torch.autograd.Function):
    """mean_backward: before 2.16 it expands and then divides, which allocates a tensor of the input's size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        reduced_dims = [dim % max(x.dim(), 1) for dim in args[0]] if args and args[0] else range(x.dim())
        ctx.input_shape = x.shape
        ctx.keepdim_shape = [1 if dim in reduced_dims else size for dim, size in enumerate(x.shape)]
        return operator(x, *args, **kwargs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        element_count = ctx.input_shape.numel() // max(grad.numel(), 1)
        grad = grad.reshape(ctx.keepdim_shape)
        if releases.current.materializes_mean_gradient:
            return grad.expand(ctx.input_shape) / element_count, None, None, None
        return (grad / element_count).expand(ctx.input_shape), None, None, None


def _compute_logistic_loss(
    operator: Any, x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None, reduction: int = 1
) -> Tensor:
    if _uses_plain_autograd(x) and not target.requires_grad and weight is None and pos_weight is None:
        return _LogisticLoss.apply(x, target, operator, reduction)
    return _call_original(operator, x, target, weight, pos_weight, reduction)


class _LogisticLoss(torch.autograd.Function):
    """binary_cross_entropy_with_logits_backward works in place on a GPU, but not under a dispatch mode."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, operator: Any, reduction: int) -> Tensor:
        ctx.save_for_backward(x, target)
        ctx.divisor = x.numel() if reduction == _MEAN_REDUCTION else None
        return operator(x, target, None, None, reduction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        x, target = ctx.saved_tensors
        if torch.is_grad_enabled():  # with create_graph=True, the sigmoid is saved and must not be overwritten
            result = (x.sigmoid() - target) * grad
        elif releases.current.splits_logistic_gradient:
            positive_term = x.neg().sigmoid_().mul_(target)
            result = x.sigmoid().mul_(1 - target).sub_(positive_term).mul_(grad)
        else:
            result = x.sigmoid().sub_(target).mul_(grad)
        return result.div_(ctx.divisor) if ctx.divisor else result, None, None, None
