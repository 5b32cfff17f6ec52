"""The nodes that a sweep may use, and whether they can give a point what it asks for."""

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Literal

from ...errors import InputError, RunError
from ...machine import gpu_types, spilling
from ...machine.hardware import SAME_SIZE, Gpu, Machine
from ...sweep.options import Options
from ...sweep.points import Point
from ..executor import Offer

_RANKS_A_CORE = 4  # on a CPU, where ranks only try a job out


@dataclass
class Node:
    id: str
    machine: Machine | None  # None until it has been looked at
    gpus: int  # as Ray counts them
    cpus: int
    gpu_type: str | None


class Inventory:
    def __init__(self, nodes: list[Node], options: Options, where: str, warn: Callable[[str], None]) -> None:
        self.nodes, self._options, self._where, self._warn = nodes, options, where, warn
        holders = [node for node in nodes if node.gpus]
        broken = {m.node: m.why_no_cuda for node in holders if (m := node.machine) and m.why_no_cuda}
        working = any(node.machine and not node.machine.why_no_cuda for node in holders)
        self.uses_gpus = options.device == "cuda" or (options.device == "auto" and (bool(holders) or options.wait))
        if options.device == "cuda" and not working and (holders or not options.wait):
            reasons = broken or {m.node: m.why_no_cuda for node in nodes if (m := node.machine) and m.why_no_cuda}
            why = "; ".join(dict.fromkeys(filter(None, reasons.values()))) or "Ray counts none"
            raise InputError(f"device cuda: {where} has no working GPU: {why}. See `vramsweep doctor`{self._or_wait}")
        self.device: Literal["auto", "cuda", "cpu"] = "auto" if self.uses_gpus else "cpu"
        # Beside a GPU that works, a broken one gets no trial, and never a quiet CPU run.
        if self.uses_gpus and (working or options.device == "cuda"):
            self.device = "cuda"
        self._named: set[str] = set()
        if problem := self._name_broken_nodes():
            raise InputError(problem)
        count = sum(node.gpus for node in nodes)
        if options.gpus and options.gpus > count and options.device != "cpu" and not options.wait:
            raise InputError(f"--gpus {options.gpus}: {where} has {count or 'no'} usable GPUs{self._or_wait}")
        if not self.uses_gpus and not any(node.cpus for node in nodes) and not options.wait:
            raise InputError(f"{where} offers no GPU and no CPU{self._or_wait}")

    def follow(self, nodes: list[Node]) -> None:
        self.nodes = nodes
        if problem := self._name_broken_nodes():
            raise RunError(problem)

    def _why_broken(self, node: Node) -> str | None:
        if not (self.uses_gpus and node.gpus and node.machine):
            return None
        return node.machine.why_no_cuda if self.device == "cuda" else node.machine.mismatch

    def _name_broken_nodes(self) -> str | None:
        """Warn of each one once. If there are no others, return the reason why the sweep cannot run instead."""
        holders = [node for node in self.nodes if node.gpus]
        broken = {
            node.id: f"on {node.machine.node}, {why}"
            for node in holders
            if (why := self._why_broken(node)) and node.machine
        }
        if broken and len(broken) == len(holders):
            return f"{self._where} has no working GPU: {next(iter(broken.values()))}. See `vramsweep doctor`"
        for node_id in broken.keys() - self._named:
            self._warn(f"a node gets no trials: {broken[node_id]}")
        self._named.update(broken)
        return None

    @property
    def _or_wait(self) -> str:
        return "; pass --wait if an autoscaler will add nodes" if self._options.address else ""

    @property
    def cpus_a_trial(self) -> int:
        """A CPU trial has a node to itself, or as much of it as the smallest node has."""
        return min((node.cpus for node in self.nodes if node.cpus), default=1)

    def devices(self, gpu_type: str | None = None) -> int:
        if not self.uses_gpus:
            return sum(node.cpus // self.cpus_a_trial for node in self.nodes)
        return min(sum(node.gpus for node in self.eligible(gpu_type)), self._options.gpus or 2**31)

    def eligible(self, gpu_type: str | None, ranks: int = 1) -> list[Node]:
        usable = [node for node in self.nodes if self._most_ranks(node) >= ranks and not self._why_broken(node)]
        return [node for node in usable if gpu_type is None or (self.uses_gpus and self._is_of(gpu_type, node))]

    def _is_of(self, gpu_type: str, node: Node) -> bool:
        """Ray tells GPUs apart by node only, so all must be of the type. Its label is GPU 0's name, without a size."""
        gpus = self._gpus(node)[: None if self._options.address else self._options.gpus]
        matches = [gpu_types.is_type(gpu_type, gpu.name, gpu.total_bytes) for gpu in gpus]
        return all(matches) if any(matches) else gpu_types.is_type(gpu_type, node.gpu_type)

    def vetted_for(self, point: Point) -> frozenset[str] | None:
        """The nodes that have been looked at, and found right for the point. None where any will do."""
        if not (self._options.address and self.uses_gpus):
            return None
        return frozenset(node.id for node in self.nodes_for(point) if node.machine)

    def selector_for(self, point: Point, avoided: Set[str]) -> dict[str, str]:
        """Ray's label selector for the point. It lets in nodes that are yet to come, for an autoscaler to add."""
        if not self._options.address:
            return {}
        selector, right = {}, self.nodes_for(point)
        ids, labels = {node.id for node in right}, {node.gpu_type for node in right}
        others = [node for node in self.nodes if self.uses_gpus and node.gpus and node.machine and node.id not in ids]
        if (wanted := point.value("gpu_type")) and None not in labels:
            labels |= gpu_types.likely_labels(wanted)
            selector[gpu_types.LABEL] = f"in({','.join(sorted(filter(None, labels)))})"
            others = [node for node in others if node.gpu_type in labels]
        if excluded := {node.id for node in others} | (set(avoided) if ids - avoided else set()):
            selector["ray.io/node-id"] = f"!in({','.join(sorted(excluded))})"
        return selector

    def gpus_for(self, point: Point) -> int:
        """How many GPUs the point's trial holds. Its ranks share some only where no node has one for each."""
        ranks = point.real_ranks
        if ranks == 1 or not self.uses_gpus:
            return 1
        most = max(map(self._usable_gpus, self.eligible(point.value("gpu_type"))), default=0)
        return -(-ranks // self._options.per_gpu) if most < ranks <= most * self._options.per_gpu else ranks

    def nodes_for(self, point: Point) -> list[Node]:
        nodes, gpus = self.eligible(point.value("gpu_type"), point.real_ranks), self.gpus_for(point)
        return [node for node in nodes if not self.uses_gpus or node.gpus >= gpus]

    def _usable_gpus(self, node: Node) -> int:
        return min(node.gpus, self._options.gpus or node.gpus)

    def _most_ranks(self, node: Node) -> int:
        if self.uses_gpus:
            return self._usable_gpus(node) * self._options.per_gpu
        return node.cpus and _RANKS_A_CORE * (node.machine.cores if node.machine else node.cpus)

    def _gpus(self, node: Node) -> tuple[Gpu, ...]:
        machine = node.machine
        return machine.gpus[: node.gpus] if machine and self.uses_gpus and not machine.why_no_cuda else ()

    def offer(self, gpu_type: str | None) -> Offer:
        known = [(node.machine, self._gpus(node)) for node in self.eligible(gpu_type) if node.machine]
        fingerprints = frozenset(machine.fingerprint(gpu) for machine, gpus in known for gpu in gpus or (None,))
        smallest = min((gpu for _, gpus in known for gpu in gpus), key=lambda gpu: gpu.total_bytes, default=None)
        most_ranks = None if self._options.wait else max(map(self._most_ranks, self.eligible(gpu_type)), default=None)
        return Offer(fingerprints, smallest, spilling.capacity(smallest) if smallest else None, most_ranks)

    def check(self, points: list[Point]) -> None:
        self._check_gpus(points)
        self._check_ranks(points)

    def _check_ranks(self, points: list[Point]) -> None:
        waits = self._options.wait and self._options.address
        for gpu_type, ranks in {(point.value("gpu_type"), point.real_ranks) for point in points if point.has_ranks}:
            if self.eligible(gpu_type, ranks) or (waits and ranks <= (self._options.gpus or ranks)):
                continue
            nodes = self.eligible(gpu_type)
            if self.uses_gpus:
                has = f"{max(map(self._usable_gpus, nodes), default=0)} usable"
                needs = f"{ranks} GPUs{f' of type {gpu_type}' if gpu_type else ''}"
            else:
                has, needs = f"no GPU, and cores for {max(map(self._most_ranks, nodes), default=0)}", f"{ranks} ranks"
            where = "the cluster's largest" if self._options.address else self._where
            raise InputError(
                f"world_size: {ranks} needs a node for {needs}, and {where} has {has}. Add peers=emulated to measure "
                f"rank 0 on one device, or use `vramsweep predict`{self._or_wait}"
            )

    def _check_gpus(self, points: list[Point]) -> None:
        for gpu_type, card in dict.fromkeys((point.value("gpu_type"), point.value("card")) for point in points):
            nodes = self.eligible(gpu_type)
            if gpu_type and not nodes and self._options.wait:
                labels = ", ".join(sorted(gpu_types.likely_labels(gpu_type)))
                self._warn(
                    f"waiting for a node with {gpu_type}: an autoscaler needs a node type labelled one of {labels}"
                )
            elif gpu_type and not nodes:
                offered = {name for node in self.eligible(None) if self.uses_gpus for name in self._names(node)}
                has = ", ".join(sorted(offered)) or "no GPU in use"
                raise InputError(f"gpu_type: '{gpu_type}' was asked for, and {self._where} has {has}{self._or_wait}")
            for gpu in (gpu for node in nodes for gpu in self._gpus(node)):
                if problem := gpu.why_too_small_for(card):
                    raise InputError(problem)

    def _names(self, node: Node) -> list[str]:
        return [gpu.name for gpu in self._gpus(node)] or [node.gpu_type or "an unnamed type"]

    def check_one_size(self, points: list[Point]) -> None:
        """Searching and pruning compare verdicts, which makes sense only if all came from one size of GPU."""
        for gpu_type, limit, card in {(p.value("gpu_type"), p.value("memory_limit"), p.value("card")) for p in points}:
            gpus = sorted(
                (gpu for node in self.eligible(gpu_type) for gpu in self._gpus(node)), key=lambda gpu: gpu.total_bytes
            )
            if not gpus or gpus[0].total_bytes >= gpus[-1].total_bytes * SAME_SIZE:
                continue
            if not card and (limit is None or limit > spilling.capacity(gpus[0])):
                raise InputError(
                    f"a search, or --prune, needs one size of GPU, and {self._where} has both {gpus[0].name} and "
                    f"{gpus[-1].name}; set gpu_type, card or a memory_limit that fits the smaller"
                )
