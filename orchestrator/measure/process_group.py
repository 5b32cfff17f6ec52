"""Makes this process a rank: torchrun's variables, a private rendezvous, and real or emulated peers."""

import itertools
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.rendezvous import _rendezvous_handlers
from wrapt import register_post_import_hook

from orchestrator.tasks.signatures import get_signature

from ..protocol.columns import LIBRARIES
from ..protocol.orders import Launch
from .emulated_group import BACKEND, EmulatedGroup

_NEVER_OPENED_PORT = 29500  # torchrun's default
# All ranks are on one machine, so nothing needs to listen beyond it. NCCL's diagnostics would open a fixed port.
_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}
_USE_EVERY_GPU = ("torch", "triton", "deepspeed", *LIBRARIES)


class ProcessGroups:
    """Decides what every process group of this process will be. That cannot be undone."""

    def __init__(self, launch: Launch, emulated: bool, warn: Callable[[str], None]) -> None:
        self._launch, self._emulated = launch, emulated
        self._world_size = launch.call.world_size or 1
        self._meetings = itertools.count()
        self.any_made = False
        if launch.call.world_size:
            own = launch.call.params["env"] or {}
            os.environ.update({name: value for name, value in self._variables().items() if name not in own})
            for module in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
                vars(sys.modules[module])["start_processes"] = self._run_own_rank
        # Whatever address a script names, no port is opened for it: torch's would listen on every interface.
        _rendezvous_handlers.update(dict.fromkeys(("env", "tcp"), self._meet))
        make_group = c10d._new_process_group_helper
        c10d._new_process_group_helper = lambda *args, **kwargs: self._make_group(make_group, *args, **kwargs)
        if emulated:
            dist.Backend.register_backend(BACKEND, _emulated_group, extended_api=True, devices=["cpu", "cuda"])
            dist.monitored_barrier = c10d.monitored_barrier = lambda *_, **__: None  # it asks for gloo by name
            register_post_import_hook(_accept_partial_checkpoints, "torch.distributed.checkpoint.default_planner")
            register_post_import_hook(partial(_keep_optimizer_state_apart, warn), "torch.distributed.fsdp")
        if emulated and launch.device == "cuda":
            _pretend_gpus(self._world_size)

    def join(self) -> None:
        dist.init_process_group("gloo" if self._launch.device == "cpu" else "cpu:gloo,cuda:nccl")

    def _variables(self) -> dict[str, str]:
        launch = self._launch
        # Ranks that share a GPU each pass for a machine of their own. NCCL would refuse them otherwise.
        on_this_machine = 1 if launch.shares_gpu else self._world_size
        variables: dict[str, object] = {
            **dict.fromkeys(("RANK", "ROLE_RANK"), launch.rank),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), self._world_size),
            "LOCAL_RANK": launch.local_rank,
            "LOCAL_WORLD_SIZE": on_this_machine,
            "GROUP_RANK": launch.rank // on_this_machine,
            "GROUP_WORLD_SIZE": self._world_size // on_this_machine,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": _NEVER_OPENED_PORT,
            "TORCHELASTIC_RUN_ID": "none",
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            **_ON_LOOPBACK,
        }
        if launch.shares_gpu:
            variables["NCCL_HOSTID"] = f"rank{launch.rank}"
        if launch.device == "cpu":  # as under `accelerate launch --cpu`; without it, each rank would train alone
            variables["ACCELERATE_USE_CPU"] = "true"
        return {name: str(value) for name, value in variables.items()}

    def _meet(self, url: str, **_: Any) -> Iterator[tuple[dist.Store, int, int]]:
        asked = re.search(r"[?&]world_size=(\d+)", url)
        self._check_size(int(asked[1] if asked else os.environ.get("WORLD_SIZE", self._world_size)))
        if self._emulated or self._world_size == 1:
            store: dist.Store = dist.HashStore()
        else:
            assert self._launch.rendezvous
            store = dist.FileStore(os.path.join(self._launch.rendezvous, str(next(self._meetings))), self._world_size)
        yield store, self._launch.rank, self._world_size

    def _check_size(self, asked: int) -> None:
        if asked != self._world_size:
            raise ValueError(
                f"the code asks for {asked} ranks, and the trial has {self._world_size}; set world_size={asked}. "
                "Where a script's args need the number, write {ranks}: {world_size} is the script's own"
            )

    def _run_own_rank(
        self, fn: Callable[..., object], args: Any = (), nprocs: int = 1, join: bool = True, *_: Any, **__: Any
    ) -> None:
        """Stands in for `torch.multiprocessing.spawn`: the ranks that it would start are running already."""
        self._check_size(nprocs)
        if not join:
            raise NotImplementedError("with world_size, torch.multiprocessing.spawn needs join=True")
        fn(self._launch.rank, *args)

    def _make_group(self, make_group: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.any_made = True
        arguments = get_signature(make_group).bind(*args, **kwargs).arguments
        if not arguments["global_ranks_in_group"]:  # it is the group of all ranks
            self._check_size(arguments["group_size"])
        if self._emulated or self._launch.device == "cpu":
            arguments |= {"backend": dist.Backend(BACKEND if self._emulated else "gloo")}
            arguments |= {"backend_options": None, "device_id": None}
        return make_group(**arguments)


def _emulated_group(options: Any, _: Any) -> EmulatedGroup:
    return EmulatedGroup(options.group_rank, options.group_size, options.group_id)


def _accept_partial_checkpoints(planner: Any) -> None:
    """A sharded checkpoint is checked for the other ranks' parts. The check returns True, or later a list of faults."""
    validate = planner._validate_global_plan
    planner._validate_global_plan = lambda plan, metadata: validate([], type(metadata)({}))


def _keep_optimizer_state_apart(warn: Callable[[str], None], fsdp: Any) -> None:
    """FSDP1 gathers it for a checkpoint, and would miss the parameters of which rank 0 holds nothing."""

    def own_part(model: Any, optim: torch.optim.Optimizer, *_: Any, **__: Any) -> dict[str, Any]:
        warn("FSDP1's optimizer state was saved without being gathered; with real ranks, that may need more memory")
        return optim.state_dict()

    fsdp.FullyShardedDataParallel.optim_state_dict = staticmethod(own_part)


def _pretend_gpus(count: int) -> None:
    """Lightning and many scripts check that each rank has a GPU. Libraries that go on to ask each get the truth."""
    true_count = torch.cuda.device_count

    def device_count() -> int:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return true_count() if caller.partition(".")[0] in _USE_EVERY_GPU else count

    torch.cuda.device_count = device_count
