"""What goes out to a trial. The driver sends a worker an Order, and the worker sends its warm server a Launch."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .calibration import Calibration
from .cards import GpuSpec, allocator_cap
from .task import TaskRef

Device = Literal["cuda", "cpu"] | GpuSpec
"""Where a trial is measured, or the model of GPU that it is predicted for."""
Peers = Literal["real", "emulated"]
ADAPTER_OF = "adapter of "
"""Before an argument's name, the key of the adapter that goes on that argument's model."""


@dataclass(frozen=True)
class Asset:
    """A file or a model that an argument names, and that the node must find or fetch."""

    kind: Literal["preset", "hub", "folder", "source", "path"]  # a folder holds a model, and a source is code
    name: str  # the preset's name, the hub's id, or the path on the driver
    revision: str | None = None
    weights: bool = False
    adapter: bool = False


@dataclass(frozen=True, kw_only=True)
class TaskCall:
    """What to run."""

    task: TaskRef
    arguments: dict[str, Any]  # what the task's function is given
    assets: dict[str, Asset] = field(default_factory=dict)  # more arguments, which become paths on the node
    params: dict[str, Any]  # every parameter as it stands in the row, the common ones too
    cwd: str
    launch_s: float | None = None
    for_torch: str | None = None  # None also where the task has a parameter of its own by this name
    world_size: int | None = None  # None where the point gives none. It then has no process group either.
    peers: Peers = "real"
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # those in `arguments`, `assets` and `params`

    @property
    def cap(self) -> int | None:
        return allocator_cap(self.params["memory_limit"], self.params["card"], self.world_size)

    @property
    def emulates_peers(self) -> bool:
        return self.peers == "emulated" and (self.world_size or 1) > 1

    @property
    def real_ranks(self) -> int:
        """How many processes measure it."""
        return 1 if self.emulates_peers else self.world_size or 1

    def drop_weights(self) -> "TaskCall":
        """Return a copy whose models are fetched without their weights, which a prediction does not read."""
        return replace(self, assets={name: replace(asset, weights=False) for name, asset in self.assets.items()})


@dataclass(frozen=True)
class Limits:
    """What a trial is stopped for."""

    timeout: float
    host_memory: int | None = None


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """What the libraries read as they are imported. A trial is forked only from a process that had the same."""

    threads: int
    variables: dict[str, str]  # the parameter `env`
    capability: tuple[int, int] | None  # of the real GPU; None on a CPU and in a prediction
    cwd: str
    predicts: bool = False


@dataclass(frozen=True)
class ZygoteAddress:
    path: str  # of its socket
    settings: ServerSettings


@dataclass(frozen=True, kw_only=True)
class Order:
    """One trial, for whichever worker takes it. Its paths are the driver's."""

    call: TaskCall
    device: Device | Literal["auto"]  # auto is a GPU if it works, and otherwise the CPU
    limits: Limits
    snapshot: bool = False
    holds_gpu: bool = False  # the worker was given one GPU or more, in CUDA_VISIBLE_DEVICES
    shared: bool = False  # other trials may run on the same device
    threads: int | None = None  # None is this trial's share of the node's cores
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    uploaded: bool = False  # the node may not be the driver's, so files are looked for among the uploaded ones
    stored_for: frozenset[str] = frozenset()  # fingerprints of machines that need not run it: their rows are stored
    other_gpus: frozenset[GpuSpec] = frozenset()  # a prediction says for which of these it holds too
    calibrations: dict[str, Calibration] = field(default_factory=dict, repr=False)  # the user's own, by card
    seeks_need: bool = True  # a predicted OOM goes on, to find how much memory would do
    zygote: ZygoteAddress | None = None  # the driver's, if the worker is on its machine


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One process of a trial. Its paths are the node's own, and no asset is left to find."""

    call: TaskCall
    device: Device
    rank: int = 0
    shares_gpu: bool = False  # another rank of the trial is on the same one
    snapshot: bool = False
    visible_devices: str | None = None
    other_gpus: frozenset[GpuSpec] = frozenset()  # as in an Order
    calibrations: dict[str, Calibration] = field(default_factory=dict, repr=False)  # likewise
    seeks_need: bool = True  # likewise
    scratch: str | None = None  # becomes `trial.folder`
    rendezvous: str | None = None  # a private folder, in whose files real ranks find one another

    @property
    def local_rank(self) -> int:
        """Its GPU's place among the visible ones. Where ranks share GPUs, each sees only its own."""
        return 0 if self.shares_gpu else self.rank


@dataclass(frozen=True)
class Slot:
    """Where Ray put a trial."""

    node_id: str
    host: str
    gpu: str | None  # a wide trial's are separated by commas

    @property
    def is_wide(self) -> bool:
        return "," in (self.gpu or "")

    def __str__(self) -> str:
        return f"{self.host} ({self.node_id[:8]})" + ("" if self.gpu is None else f" GPU {self.gpu}")
