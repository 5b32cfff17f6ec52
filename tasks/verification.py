"""The tasks of `vramsweep calibrate` that isolate one group of kernels. Its other jobs use the built-in tasks."""

from typing import Literal

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from orchestrator import Trial

from .options import Dtype

_ATTENTION_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
# The messages of scaled_dot_product_attention when no enabled backend supports the device and the inputs.
_NO_BACKEND_MESSAGES = ("No available kernel", "No viable backend")


def run_products(trial: Trial, size: int = 2048) -> None:
    """Forward and backward, in bfloat16, through a linear layer with a bias, one without, and a batched product."""
    if trial.device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        trial.skip("this GPU does not support bfloat16")
    with trial.stage("load"):
        layers = nn.Sequential(nn.Linear(size, 4 * size), nn.GELU(), nn.Linear(4 * size, size, bias=False))
        layers.to(trial.device, torch.bfloat16)
    inputs = torch.randn(4, size // 2, size, device=trial.device, dtype=torch.bfloat16)

    def run_step() -> None:
        outputs = layers(inputs)
        (outputs @ outputs.transpose(1, 2)).mean().backward()
        layers.zero_grad()

    trial.measure(run_step)


def run_attention(
    trial: Trial, backend: Literal["cudnn", "flash", "efficient", "math"], dtype: Dtype, seq_len: int = 1024
) -> None:
    """Forward and backward through causal attention, with only `backend` enabled."""
    shape = (4, seq_len, 16, 128)
    query, key, value = (
        torch.randn(shape, device=trial.device, dtype=getattr(torch, dtype)).transpose(1, 2).requires_grad_()
        for _ in range(3)
    )

    def run_step() -> None:
        with sdpa_kernel(_ATTENTION_BACKENDS[backend]):
            output = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        torch.autograd.grad(output, (query, key, value), torch.ones_like(output))

    try:
        trial.measure(run_step)
    except RuntimeError as error:
        if not str(error).startswith(_NO_BACKEND_MESSAGES):
            raise
        trial.skip(f"torch has no {backend} attention kernel for this device in {dtype}")
