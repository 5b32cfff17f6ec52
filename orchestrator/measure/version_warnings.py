"""Warnings for a row whose `card` is emulated under assumptions that its torch version does not meet."""

from collections.abc import Iterator

from ..machine import torch_builds
from ..protocol.cards import NCCL_BYTES, NCCL_LAST_TORCH, GpuSpec, nccl_bytes
from ..units import MIB


def get_version_warnings(card: str | None, world_size: int | None, torch_version: str) -> Iterator[str]:
    if not card:
        return
    needs_cuda_12 = GpuSpec.of(card).capability < torch_builds.MINIMUM_CAPABILITIES[13]
    if needs_cuda_12 and torch_builds.is_newer_release(torch_version, torch_builds.LAST_CUDA_12_TORCH):
        yield f"torch {torch_version} does not run on a real {card}, which needs {torch_builds.LEGACY_BUILD_ADVICE}"
    if nccl_bytes(world_size) and torch_builds.is_newer_release(torch_version, NCCL_LAST_TORCH):
        yield (
            f"the {NCCL_BYTES // MIB} MiB that the cap leaves for NCCL is unverified for torch {torch_version}, "
            "which has a new NCCL process group"
        )
