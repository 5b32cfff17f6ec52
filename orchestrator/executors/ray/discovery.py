"""Looks at each node of a cluster as it appears."""

from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...errors import InputError, RunError
from ...machine import gpu_types, hardware
from ...machine.diagnostics import Check
from ...protocol.columns import LIBRARIES
from . import remote
from .inventory import Node

_FIRST_LOOK_SECONDS = 25
_EXAMINE_SECONDS = 600
_TYPE_RESOURCE = "accelerator_type:"


class Discovery:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._nodes: dict[str, Node] = {}
        self._looks: dict[Any, Node] = {}
        self._failed: set[str] = set()  # nodes to look at again
        self._own = hardware.look("").versions

    def first(self) -> list[Node]:
        self.refresh()
        if self._looks:
            ray.wait(list(self._looks), num_returns=len(self._looks), timeout=_FIRST_LOOK_SECONDS)
        try:
            return self.refresh()
        except RunError as error:
            raise InputError(str(error)) from None

    def refresh(self) -> list[Node]:
        alive = [entry for entry in ray.nodes() if entry["Alive"]]
        for entry in alive:
            if entry["NodeID"] not in self._nodes or entry["NodeID"] in self._failed:
                self._failed.discard(entry["NodeID"])
                self._add(entry)
        looks = list(self._looks)
        for look in ray.wait(looks, num_returns=len(looks), timeout=0)[0] if looks else ():
            self._take_look(self._looks.pop(look), look)
        return [self._nodes[entry["NodeID"]] for entry in alive]

    def _add(self, entry: dict[str, Any]) -> None:
        resources = entry["Resources"]
        named = [name.removeprefix(_TYPE_RESOURCE) for name in resources if name.startswith(_TYPE_RESOURCE)]
        gpu_type = entry.get("Labels", {}).get(gpu_types.LABEL) or next(iter(named), None)
        node = Node(entry["NodeID"], None, int(resources.get("GPU", 0)), int(resources.get("CPU", 0)), gpu_type)
        self._nodes[node.id] = node
        if node.gpus or node.cpus:
            self._looks[remote.look_at_node.options(scheduling_strategy=_at(node)).remote()] = node

    def _take_look(self, node: Node, look: Any) -> None:
        try:
            node.machine = machine = ray.get(look)
        except (ray.exceptions.RayTaskError, ray.exceptions.RuntimeEnvSetupError) as error:
            last = str(error).strip().splitlines()[-1]
            raise RunError(f"node {node.id[:8]} cannot run vramsweep: {last}; install its dependencies there") from None
        except ray.exceptions.RayError:
            self._failed.add(node.id)  # it has gone again, or only its worker has
            return
        if differences := version_differences(machine.versions, self._own):
            self._warn(f"{machine.node} has other versions than this machine: {differences}")


def version_differences(theirs: dict[str, str | None], ours: dict[str, str | None]) -> str:
    """A local build tag is no difference: a laptop's torch 2.13.0+cpu goes with a node's 2.13.0."""
    return ", ".join(
        f"{name} {theirs[name] or 'missing'} (here {ours[name] or 'missing'})"
        for name in LIBRARIES
        if (theirs[name] or "").partition("+")[0] != (ours[name] or "").partition("+")[0]
    )


def examine_cluster() -> list[Check]:
    """The diagnostics of each node that runs trials, with what Ray knows of it."""
    discovery = Discovery(lambda text: None)
    nodes = [node for node in discovery.first() if node.gpus or node.cpus]
    answers = [remote.examine_node.options(scheduling_strategy=_at(node)).remote() for node in nodes]
    checks = []
    for node, answer in zip(nodes, answers, strict=True):
        name = f"{node.machine.node if node.machine else 'node'} ({node.id[:8]})"
        unusable = node.gpus and node.machine and node.machine.why_no_cuda
        offered = f"offers {node.gpus} GPUs{f' of type {node.gpu_type}' if node.gpu_type else ''} and {node.cpus} CPUs"
        checks.append(
            Check(name, "ray", "problem" if unusable else "ok", f"{offered}, but {unusable}" if unusable else offered)
        )
        if node.machine and (differences := version_differences(node.machine.versions, hardware.look("").versions)):
            checks.append(Check(name, "versions", "warning", differences))
        try:
            checks += [check._replace(node=name) for check in ray.get(answer, timeout=_EXAMINE_SECONDS)]
        except ray.exceptions.RayError as error:
            checks.append(Check(name, "checkup", "problem", str(error).strip().splitlines()[-1]))
    return checks or [Check("cluster", "ray", "problem", "no node offers a GPU or a CPU")]


def _at(node: Node) -> Any:
    return NodeAffinitySchedulingStrategy(node.id, soft=False)
