"""Which torch releases have a build for each CUDA version, according to PyTorch's RELEASE.md."""

from ..protocol.versions import parse_release

LAST_CUDA_12_TORCH = "2.14"
"""The last torch release with a CUDA 12 build, and so the last for drivers below 580 and for the V100."""
LEGACY_CUDA = "12.6"
"""The only CUDA 12 build of that release, and the only build of any supported release that runs on a V100."""
_LAST_TORCH_BY_CUDA = {"12.8": "2.11"}
# For each major version of CUDA: the oldest driver that runs it, and the lowest compute capability that it supports.
MINIMUM_DRIVERS = {12: 525, 13: 580}
MINIMUM_CAPABILITIES = {12: (5, 0), 13: (7, 5)}
LEGACY_BUILD_ADVICE = f"torch {LAST_CUDA_12_TORCH} built for CUDA {LEGACY_CUDA}, the last release for CUDA 12"


def is_newer_release(version: str, release: str) -> bool:
    """Compares major and minor versions only: 2.14.1+cu126 is not newer than 2.14."""
    return parse_release(version) > parse_release(release)


def explain_missing_build(torch_version: str, cuda_version: str) -> str | None:
    """Why `torch_version` has no build for `cuda_version`. None if that is not known to be so."""
    if is_newer_release(cuda_version, "12.9"):
        return None
    last_torch = _LAST_TORCH_BY_CUDA.get(cuda_version, LAST_CUDA_12_TORCH)
    if cuda_version.startswith("12.") and not is_newer_release(torch_version, last_torch):
        return None
    return f"torch {torch_version} has no build for CUDA {cuda_version}; use {LEGACY_BUILD_ADVICE}"
