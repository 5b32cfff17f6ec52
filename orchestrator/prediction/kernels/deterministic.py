"""The effect of `torch.use_deterministic_algorithms` on what kernels allocate."""

import torch

# In deterministic mode these run other kernels, most of which sort their indices. No rule models those.
_UNMODELLED_OPERATORS = {"index_add", "index_copy", "put", "scatter", "scatter_add", "scatter_reduce"}


def is_enforced() -> bool:
    """Return whether attention must be deterministic. With `warn_only=True` it keeps its default kernels."""
    return torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()


def get_warning(name: str) -> str | None:
    """Return a row warning if the operator now runs a deterministic kernel whose temporaries are not modelled."""
    if name in _UNMODELLED_OPERATORS and torch.are_deterministic_algorithms_enabled():
        return f"with use_deterministic_algorithms, {name} allocates unmodelled temporaries, so the peak may be too low"
    return None
