"""What a worker does with an order. Nothing here knows Ray, beyond the numbers that it is given."""

import dataclasses
import os
from collections.abc import Mapping, Sequence

from ..isolation import server_handle, watchdog
from ..isolation.environment import environment
from ..machine import hardware
from ..machine.hardware import Gpu, Machine
from ..protocol.allocations import Allocations
from ..protocol.cards import NCCL_BYTES, OUTSIDE_BYTES, GpuSpec
from ..protocol.columns import VERSIONS, Columns, distinct
from ..protocol.orders import Device, Launch, Order, ServerSettings, TaskCall
from ..protocol.results import AlreadyStored, TrialResult
from ..protocol.status import Status
from ..redaction import Redactor, drop_plain_words, list_environment_secrets
from .assets import AssetFinder
from .downloads import Missing
from .spill_guard import SpillGuard

_ERROR_CHARACTERS = 3_000


def run_order(order: Order, trials_at_once: int) -> TrialResult | AlreadyStored:
    """Run the trial on the GPUs that this process was given, or on the CPU. A failure is returned, never raised.

    `trials_at_once` is how many trials of one rank the node runs at once.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if order.holds_gpu else ""
    machine = hardware.look(visible)
    gpu = machine.gpus[0] if order.device in ("auto", "cuda") and not machine.why_no_cuda else None
    if (fingerprint := machine.fingerprint(gpu)) in order.stored_for:
        return AlreadyStored(fingerprint)
    device: Device = ("cuda" if gpu else "cpu") if order.device == "auto" else order.device
    settings = ServerSettings(
        threads=order.threads or machine.threads_for_each(trials_at_once),
        variables={name: v for name, v in (order.call.params["env"] or {}).items() if name not in order.secrets},
        capability=gpu.capability if gpu else None,
        cwd=order.call.cwd,
        predicts=isinstance(device, GpuSpec),
    )
    env = environment(settings) | order.secrets
    redact, redact_name = (
        Redactor([*list_environment_secrets(passed, env), *order.call.secrets.values()])
        for passed in (order.secrets, drop_plain_words(order.secrets))
    )
    finder = AssetFinder(order.uploaded, order.secrets.get("HF_TOKEN"))
    try:
        _check_hardware(order, machine, gpu)
        call = _with_room_for_nccl(finder.resolve(order.call), gpu)  # it may download, which is no part of its time
        guard = SpillGuard(call, machine.gpus if gpu else (), trials_at_once if order.shared else 1)
        launch = Launch(
            call=guard.capped_call,
            device=device,
            snapshot=order.snapshot,
            visible_devices=visible if gpu or not machine.gpus else "",
            other_gpus=order.other_gpus,
            calibrations=order.calibrations,
            seeks_need=order.seeks_need,
        )
        ranks = _place_ranks(launch, machine.gpus if gpu else ())
        server = server_handle.server_for(launch.call.task, dataclasses.replace(settings, cwd=launch.call.cwd), env)
        notes = server.prepare(launch.call, order.zygote)
        concurrent_trials = max(trials_at_once // len(ranks), 1)
        result = watchdog.run_trial(server, ranks, order.limits, order.shared, concurrent_trials, redact)
        result.notes = notes
        guard.explain(result.columns)
    except (Missing, server_handle.ServerDied) as error:
        result = TrialResult(Columns(status=Status.ERROR, error=str(error)))

    if order.device == "auto" and not gpu:
        result.notes.append(f"trials on {machine.node} run on its CPU: {machine.why_no_cuda}")
    if order.snapshot and gpu:
        result.reusable = False  # recording stacks slowed its steps, so it must not be reused
    elif order.snapshot and not isinstance(device, GpuSpec):
        result.notes.append("--snapshot needs a GPU: PyTorch keeps no such record of a CPU's memory")
    if result.reads and order.uploaded:
        files = [read._replace(path=finder.on_driver(read.path)) for read in result.reads.files]
        result.reads = dataclasses.replace(result.reads, files=files, outputs=[], remote=True)
    result.fingerprint = fingerprint
    columns = _where_it_ran(order, device, machine, gpu, env)
    columns.update(result.columns)  # the task may have changed its allocator's settings
    result.columns = columns
    return _redacted(result, redact, redact_name)


def _with_room_for_nccl(call: TaskCall, gpu: Gpu | None) -> TaskCall:
    """With emulated peers there is no NCCL on the GPU, so the room that it would take is kept free by a cap."""
    if not (gpu and call.emulates_peers) or call.params["card"]:
        return call
    most = gpu.total_bytes - OUTSIDE_BYTES - NCCL_BYTES
    return dataclasses.replace(call, params=call.params | {"memory_limit": min(call.cap or most, most)})


def _place_ranks(launch: Launch, gpus: Sequence[Gpu]) -> list[tuple[Launch, Gpu | None]]:
    """As under torchrun, every rank sees all of the trial's GPUs, unless there are too few for each to have its own."""
    count = 1 if isinstance(launch.device, GpuSpec) else launch.call.real_ranks
    ranks: list[tuple[Launch, Gpu | None]] = []
    for rank in range(count):
        own, gpu = dataclasses.replace(launch, rank=rank), gpus[rank % len(gpus)] if gpus else None
        if gpu and count > len(gpus):
            own = dataclasses.replace(own, shares_gpu=True, visible_devices=gpu.uuid)
        ranks.append((own, gpu))
    return ranks


def _check_hardware(order: Order, machine: Machine, gpu: Gpu | None) -> None:
    """The driver has checked the same, but this node may have joined since."""
    if order.device == "cuda" and not gpu:
        raise Missing(f"device cuda: on {machine.node}, {machine.why_no_cuda}")
    if gpu and (problem := gpu.why_too_small_for(order.call.params["card"])):
        raise Missing(problem)


def _where_it_ran(order: Order, device: Device, machine: Machine, gpu: Gpu | None, env: Mapping[str, str]) -> Columns:
    columns = Columns.of({name: machine.versions[name.removesuffix("_version")] for name in VERSIONS})
    columns.node, columns.shared = machine.node, order.shared
    columns.allocator_config = hardware.format_fingerprint_variables(env)
    if isinstance(device, GpuSpec):
        columns.update(card_columns(device, order.call.params["card"]))
        return columns
    columns.device = device
    columns.cpu_threads = int(env["OMP_NUM_THREADS"]) if env["OMP_NUM_THREADS"].isdigit() else None
    if gpu:
        columns.gpu_name, columns.gpu_uuid, columns.gpu_total_bytes = gpu.name, gpu.uuid, gpu.total_bytes
    return columns


def card_columns(gpu: GpuSpec, card: str | None) -> Columns:
    """Those of a prediction. With no card there is no limit."""
    return Columns(device="cuda", gpu_name=gpu.name, gpu_total_bytes=gpu.total_bytes if card else None)


def _redacted(result: TrialResult, redact: Redactor, redact_name: Redactor) -> TrialResult:
    """Only what the task or its environment wrote can hold a secret. Our other columns are left as they are."""
    texts = {name: redact(getattr(result.columns, name)) for name in ("error", "warnings", "allocator_config")}
    texts["error"] = texts["error"] and _shortened(texts["error"])
    stages = {name: redact_name(stage) for name in ("stage", "peak_stage") if (stage := getattr(result.columns, name))}
    metrics = distinct([redact_name(name) for name in result.metrics])
    files = distinct([redact_name(name) for name in result.files])
    return dataclasses.replace(
        result,
        columns=Columns.of(result.columns.known() | texts | stages),
        metrics=dict(zip(metrics, map(redact, result.metrics.values()), strict=True)),
        stages=[stage._replace(stage=redact_name(stage.stage)) for stage in result.stages],
        series=[sample._replace(name=redact_name(sample.name)) for sample in result.series],
        allocations=result.allocations and _redacted_allocations(result.allocations, redact, redact_name),
        files=dict(zip(files, map(redact, result.files.values()), strict=True)),
        at_most={redact_name(name): most for name, most in result.at_most.items()},
        log=redact(result.log),
        notes=redact(result.notes),
    )


def _shortened(error: str) -> str:
    """A long error loses its middle, because its cause or its remedy often comes last."""
    kept = _ERROR_CHARACTERS // 2
    return error if len(error) <= _ERROR_CHARACTERS else f"{error[:kept]} [...] {error[-kept:]}"


def _redacted_allocations(allocations: Allocations, redact: Redactor, redact_name: Redactor) -> Allocations:
    groups, step = allocations
    return Allocations(
        [group._replace(module=redact(group.module), line=redact(group.line)) for group in groups],
        step and step._replace(stages=[stage and redact_name(stage) for stage in step.stages]),
    )
