"""The columns that vramsweep itself fills in `trials.parquet`. docs/results.md describes each.

Each is declared here and nowhere else: the stored schema and the lists below are derived from these fields.
"""

from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from datetime import datetime
from typing import Any, Literal, get_args

from .status import Status

ResultSource = Literal["measured", "predicted"]
LIBRARIES = ("torch", "transformers", "accelerate", "bitsandbytes", "peft")


def _in_breakdown(label: str) -> Any:
    """A column of the breakdown of the allocated peak, with the words that name it to people."""
    return field(default=None, metadata={"label": label})


@dataclass(slots=True, kw_only=True)
class _ReservedColumns:
    """No parameter or metric may take these names. So the set is closed: a new one would break somebody's task."""

    row_id: str | None = None
    trial_id: str | None = None
    sweep: str | None = None
    task: str | None = None
    status: Status | None = None
    stage: str | None = None
    error: str | None = None
    source: ResultSource | None = None
    device: Literal["cuda", "cpu"] | None = None
    gpu_name: str | None = None
    gpu_uuid: str | None = None
    gpu_total_bytes: int | None = None
    node: str | None = None
    started_at: datetime | None = None
    git_commit: str | None = None
    weights_bytes: int | None = None
    load_peak_bytes: int | None = None
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    peak_device_bytes: int | None = None
    peak_rss_bytes: int | None = None
    load_s: float | None = None
    step_s: float | None = None
    wall_s: float | None = None
    vramsweep_version: str | None = None
    python_version: str | None = None
    torch_version: str | None = None
    transformers_version: str | None = None
    accelerate_version: str | None = None
    bitsandbytes_version: str | None = None
    peft_version: str | None = None
    cuda_version: str | None = None
    driver_version: str | None = None


@dataclass(slots=True, kw_only=True)
class Columns(_ReservedColumns):
    """One row's values. None is "not known", and is stored as null.

    New columns go here. Where a task uses one of these names, it keeps it, and our column gets a leading underscore.
    """

    packed_weights_bytes: int | None = _in_breakdown("packed weights")
    other_weights_bytes: int | None = _in_breakdown("weights")
    sharded_weights_bytes: int | None = _in_breakdown("weight shards")
    gathered_bytes: int | None = _in_breakdown("gathered weights")
    adapter_bytes: int | None = _in_breakdown("adapters")
    gradient_bytes: int | None = _in_breakdown("gradients")
    optimizer_bytes: int | None = _in_breakdown("optimizer state")
    kv_cache_bytes: int | None = _in_breakdown("KV cache")
    communication_bytes: int | None = _in_breakdown("communication")
    activation_bytes: int | None = _in_breakdown("activations")
    slack_bytes: int | None = None
    context_bytes: int | None = None
    device_scope: Literal["process", "card"] | None = None
    peak_stage: str | None = None
    load_rss_bytes: int | None = None
    model_class: str | None = None
    attention_used: str | None = None
    hub_kernels: str | None = None
    stored_quantization: str | None = None
    total_parameters: int | None = None
    trainable_parameters: int | None = None
    vision_parameters: int | None = None
    needed_bytes: int | None = None
    device_s: float | None = None
    bound: str | None = None
    step_spread: float | None = None
    unstable: bool | None = None
    throttled: bool | None = None
    step_energy_j: float | None = None
    compile_s: float | None = None
    times_discarded: bool | None = None
    outdated: bool | None = None  # not stored: results/outdated.py works it out
    shared: bool | None = None
    emulated: bool | None = None
    peers_emulated: bool | None = None
    cap_bytes: int | None = None
    close: bool | None = None
    verification: str | None = None
    stopped_early: bool | None = None
    caught_ooms: int | None = None
    neighbour_bytes: int | None = None
    neighbour_oom: bool | None = None
    oom_requested_bytes: int | None = None
    exit_code: int | None = None
    signal: str | None = None
    warnings: str | None = None
    allocator_config: str | None = None
    cpu_threads: int | None = None
    log: str | None = None

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Columns":
        """For names that are computed. One that is no column raises TypeError."""
        return cls(**values)

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Columns":
        """Our columns in a stored row, without the task's parameters and metrics."""
        ours = with_own_names(row)
        return cls.of({name: ours[name] for name in OWN} | {"status": Status(ours["status"])})

    @property
    def fits(self) -> bool:
        """A task that caught an OOM went on with some smaller job than the one that was asked for."""
        return self.status == Status.OK and not self.caught_ooms

    def known(self) -> dict[str, Any]:
        return {name: value for name in OWN if (value := getattr(self, name)) is not None}

    def update(self, other: "Columns") -> None:
        """Take over the values that `other` knows."""
        for name, value in other.known().items():
            setattr(self, name, value)


def _stored_type(column: Field[Any]) -> type:
    kind = get_args(column.type)[0]
    return kind if kind in (int, float, bool, datetime) else str


OWN = {column.name: _stored_type(column) for column in fields(Columns)}
RESERVED = {column.name: OWN[column.name] for column in fields(_ReservedColumns)}
RENAMABLE = tuple(name for name in OWN if name not in RESERVED)
VERSIONS = tuple(name for name in OWN if name.endswith("_version"))
BREAKDOWN: dict[str, str] = {column.name: column.metadata["label"] for column in fields(Columns) if column.metadata}
"""The columns that add up to peak_allocated_bytes, each with its label."""
DEVICE_MEMORY = (
    *("weights_bytes", "load_peak_bytes", "peak_allocated_bytes", "peak_reserved_bytes", "slack_bytes"),
    *BREAKDOWN,
)
"""The columns that a trial's own meter fills."""


def with_own_names(row: Mapping[str, Any]) -> dict[str, Any]:
    """A table's row, with each column of ours that was renamed back under its usual name."""
    return {**row, **{name[1:]: value for name, value in row.items() if name.startswith("_")}}


def clash(name: str) -> str | None:
    """Why a parameter or a metric cannot have this name, if it cannot."""
    if name in RESERVED:
        return f"'{name}' is a reserved column; rename it"
    if name.startswith("_"):
        return f"'{name}' starts with an underscore, which is reserved; rename it"
    return None


def distinct(names: Sequence[str]) -> list[str]:
    """The names in their order, with a number after each one that came before: loss, loss_2."""
    given = set(names)
    found: dict[str, None] = {}
    for name in names:
        free, number = name, 1
        while free in found or (number > 1 and free in given):
            number += 1
            free = f"{name}_{number}"
        found[free] = None
    return list(found)
