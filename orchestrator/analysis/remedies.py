"""The changes that a trial's `allocations` call for. None of them changes what the job computes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..protocol.allocations import Kind
from ..protocol.columns import Columns

_WORTH_A_CHANGE = 0.05  # as a share of all the memory
_CHUNKS, _SHORTEST_CHUNK = 8, 128  # of a prompt
_EXPANDABLE = "expandable_segments:True"
_OLDER_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
_GROWING_WITH_THE_BATCH = (Kind.SAVED, Kind.ACTIVATIONS, Kind.LOGITS, Kind.BACKWARD_TEMPORARIES, Kind.KV_CACHE)
LASTING = (Kind.WEIGHTS, Kind.GRADIENTS, Kind.OPTIMIZER_STATE)
"""No remedy makes these smaller."""


class Remedy(NamedTuple):
    advice: str  # in words, for a task that has no parameter for it
    target: str  # what it makes smaller
    size: int  # how much of that there is now
    params: dict[str, Any]  # the parameters that make the change, if the task has them
    env: dict[str, str]

    @property
    def is_a_setting(self) -> bool:
        return bool(self.params or self.env)

    def __str__(self) -> str:
        typed = self.params | {f"env.{name}": value for name, value in self.env.items()}
        words = (f"{name}={str(value).lower() if isinstance(value, bool) else value}" for name, value in typed.items())
        return " ".join(words) or self.advice


class Tried(NamedTuple):
    """A prediction of the trial with these changes."""

    changes: list[Remedy]
    columns: Columns  # with no cap
    fits: bool | None  # under the trial's own cap, if it has one
    close: bool  # a little more or less memory would turn that
    examples: int  # in a step


def remedies(row: Columns, params: Mapping[str, Any], sizes: Mapping[str, int]) -> list[Remedy]:
    """`sizes` are the row's bytes by kind. The remedy with the most to work on comes first."""
    # Another task may mean anything by these names.
    train = params if row.task == "train" else {}

    def size_of(*kinds: Kind) -> int:
        return sum(sizes.get(kind, 0) for kind in kinds)

    found = []
    change: dict[str, Any]
    if not train.get("checkpointing"):
        change = {"checkpointing": True} if train else {}
        found.append(Remedy("checkpoint the layers", "what is saved for backward", size_of(Kind.SAVED), change, {}))
    if train.get("loss") != "chunked" and size_of(Kind.SAVED):
        is_masked = (row.model_class or "").endswith("ForMaskedLM")  # `train` chunks only a next-token loss
        change = {"loss": "chunked"} if train and not is_masked else {}
        found.append(Remedy("compute the loss in chunks", "the logits", size_of(Kind.LOGITS), change, {}))
    if train.get("optimizer", "adamw") == "adamw":
        change, size = {"optimizer": "adamw-fused"} if train else {}, size_of(Kind.OPTIMIZER_TEMPORARIES)
        found.append(Remedy("use a fused optimizer", "the optimizer's temporaries", size, change, {}))
    if row.device == "cuda" and _EXPANDABLE not in (row.allocator_config or ""):
        unused = size_of(Kind.FRAGMENTATION) + (row.slack_bytes or 0)
        # PyTorch reads the older name first.
        name = _OLDER_VARIABLE if _OLDER_VARIABLE in (row.allocator_config or "") else "PYTORCH_ALLOC_CONF"
        found.append(Remedy("", "what is reserved but unused", unused, {}, {name: _EXPANDABLE}))
    chunk = (params.get("seq_len") or 0) // _CHUNKS if row.task in ("prefill", "generate") else 0
    if chunk >= _SHORTEST_CHUNK and not (params.get("prefill_chunk") or params.get("images")):
        size = size_of(Kind.ACTIVATIONS, Kind.LOGITS)
        found.append(Remedy("", "what grows with the prompt", size, {"prefill_chunk": chunk}, {}))
    if (batch := params.get("batch_size")) != 1:
        change = _smaller_batch(batch, train.get("accumulation")) if type(batch) is int else {}
        size = size_of(*_GROWING_WITH_THE_BATCH)
        found.append(Remedy("use a smaller batch", "what grows with the batch", size, change, {}))
    least = _WORTH_A_CHANGE * sum(sizes.values())
    return sorted((each for each in found if each.size and each.size >= least), key=lambda each: -each.size)


def _smaller_batch(batch: int, accumulation: int | None) -> dict[str, int]:
    """With accumulation, an update still sees as many examples."""
    if accumulation is None:
        return {"batch_size": batch // 2}
    parts = next(number for number in range(2, batch + 1) if batch % number == 0)
    return {"batch_size": batch // parts, "accumulation": accumulation * parts}
