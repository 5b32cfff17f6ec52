"""Gets a sweep its Ray: an embedded one, or the cluster that it names."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping

from orchestrator.clusters import attached, embedded

from ...errors import InputError, RunError
from ...machine import hardware
from ...protocol.orders import ServerSettings, ZygoteAddress
from ...sweep.load import Sweep
from ...sweep.options import Options
from . import code_upload
from .executor import RayExecutor, chosen_threads
from .inventory import Inventory, Node


def expected_settings(options: Options, env: Mapping[str, str]) -> ServerSettings | None:
    """Those that the first GPU's worker will find for a point whose parameter `env` is this. None on a cluster."""
    if options.address:
        return None
    inventory = this_machine(options, warn=lambda text: None)  # opening the executor warns
    machine, slots = inventory.nodes[0].machine, inventory.devices() * options.per_gpu
    assert machine
    return ServerSettings(
        threads=chosen_threads() or machine.threads_for_each(slots),
        variables=dict(env),
        capability=machine.gpus[0].capability if inventory.uses_gpus else None,
        cwd=os.getcwd(),
    )


@contextlib.contextmanager
def open_executor(
    sweep: Sweep, warn: Callable[[str], None], zygote: ZygoteAddress | None = None
) -> Iterator[RayExecutor]:
    """Checks the points against the hardware. An embedded Ray starts only when a trial needs it."""
    with contextlib.ExitStack() as stack:
        executor = _attached(sweep, warn, stack) if sweep.options.address else _embedded(sweep, warn, stack, zygote)
        executor.inventory.check(sweep.all_points)
        executor.inventory.check_one_size(sweep.all_points if sweep.options.prune else [g.point for g in sweep.goals])
        try:
            yield executor
        finally:
            executor.cancel_all()


def _attached(sweep: Sweep, warn: Callable[[str], None], stack: contextlib.ExitStack) -> RayExecutor:
    options = sweep.options
    if options.gpus and options.per_gpu > 1:
        raise InputError("--gpus with --per-gpu: on a cluster, Ray may spread the shares over more GPUs; drop one")
    stack.enter_context(attached.connect(options.address, stack.enter_context(code_upload.staged(sweep))))
    from .discovery import Discovery  # it imports Ray, whose network settings `connect` has only now applied

    discovery = Discovery(warn)
    inventory = Inventory(discovery.first(), options, "the cluster", warn)
    return RayExecutor(sweep, inventory, living_nodes=discovery.refresh)


def _embedded(
    sweep: Sweep, warn: Callable[[str], None], stack: contextlib.ExitStack, zygote: ZygoteAddress | None
) -> RayExecutor:
    options = sweep.options
    inventory = this_machine(options, warn)

    def start() -> None:
        # As many CPUs as slots: Ray keeps that many idle workers, and each has a warm server worth keeping.
        slots, gpus = inventory.devices() * options.per_gpu, inventory.devices() if inventory.uses_gpus else 0
        stack.enter_context(embedded.start(slots, gpus))

    def living_nodes() -> list[Node]:
        if not embedded.is_alive():
            raise RunError("the embedded Ray has died; run the same command to go on")
        return inventory.nodes

    return RayExecutor(sweep, inventory, living_nodes, start, zygote)


def this_machine(options: Options, warn: Callable[[str], None]) -> Inventory:
    machine = hardware.look("" if options.device == "cpu" else None)
    broken = None if machine.mismatch else machine.why_no_cuda  # the inventory refuses a mismatch
    if broken and options.device == "auto" and (machine.gpus or machine.cuda_problem):
        warn(f"running on the CPU: {broken}")
    gpus = () if broken else machine.gpus
    names = {gpu.name for gpu in gpus[: options.gpus]}
    # Ray tells GPUs apart by node only, so a type can be promised only where all are alike.
    node = Node("local", machine, len(gpus), options.per_gpu, names.pop() if len(names) == 1 else None)
    return Inventory([node], options, "this machine", warn)
