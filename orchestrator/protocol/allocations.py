"""What fills a trial's memory: the rows of the table `allocations`, and the memory over one step."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    """In the order in which they are stacked: what lasts longest comes first."""

    WEIGHTS = "weights"
    OPTIMIZER_STATE = "optimizer_state"
    WORKSPACE = "workspace"
    GRADIENTS = "gradients"
    GATHERED_WEIGHTS = "gathered_weights"
    COMMUNICATION = "communication"
    KV_CACHE = "kv_cache"
    OTHER = "other"
    SAVED = "saved_for_backward"
    ACTIVATIONS = "activations"
    LOGITS = "logits"
    BACKWARD_TEMPORARIES = "backward_temporaries"
    OPTIMIZER_TEMPORARIES = "optimizer_temporaries"
    FRAGMENTATION = "fragmentation"
    UNKNOWN = "unknown"


KIND_OF_COLUMN = {
    "packed_weights_bytes": Kind.WEIGHTS,
    "other_weights_bytes": Kind.WEIGHTS,
    "sharded_weights_bytes": Kind.WEIGHTS,
    "adapter_bytes": Kind.WEIGHTS,
    "gathered_bytes": Kind.GATHERED_WEIGHTS,
    "gradient_bytes": Kind.GRADIENTS,
    "optimizer_bytes": Kind.OPTIMIZER_STATE,
    "communication_bytes": Kind.COMMUNICATION,
    "kv_cache_bytes": Kind.KV_CACHE,
}
"""For each column of the breakdown but `activation_bytes`, which holds all the other kinds."""


def kind_label(kind: str) -> str:
    """The words that name a kind to people."""
    return "KV cache" if kind == Kind.KV_CACHE else kind.replace("_", " ")


class AllocationGroup(NamedTuple):
    """A row of the table `allocations`."""

    kind: str
    module: str | None
    line: str | None
    shape: str | None
    dtype: str | None
    count: int | None  # type: ignore[assignment]  # it hides a tuple's method of that name
    bytes: int


class StepMemory(NamedTuple):
    """Allocated memory at some moments of the step that held the peak, spread evenly over its allocations."""

    stages: list[str | None]  # the stage at each moment
    sizes: dict[str, list[int]]  # by kind, the bytes at each moment


class Allocations(NamedTuple):
    """The message that holds both."""

    groups: list[AllocationGroup]
    step: StepMemory | None = None
