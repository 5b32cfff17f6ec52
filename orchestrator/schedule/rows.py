"""A trial as a stored row, and back. results/parts.py declares the columns that start with `@`."""

import dataclasses
import json
import os
from typing import Any

from ..errors import InputError
from ..executors.calls import call_of
from ..protocol.allocations import Allocations
from ..protocol.columns import Columns
from ..protocol.messages import StageFigures
from ..protocol.orders import Asset, TaskCall
from ..protocol.results import TrialResult
from ..protocol.status import SETTLED
from ..protocol.task import TaskRef
from ..redaction import insert_references, resolve_references
from ..sweep import locate
from ..sweep.hidden_values import collect_secrets
from ..sweep.points import Point

_TASK_FIELDS = ("name", "module", "function", "root", "file")


def to_row(point: Point, result: TrialResult, inputs: str, provenance: str) -> dict[str, Any]:
    """`inputs` is the digest that `Reuse` made of the point, and `provenance` the key that the store gave."""
    call = call_of(point)
    launch: dict[str, Any] = {
        "task": {name: getattr(call.task, name) for name in _TASK_FIELDS},
        "arguments": call.arguments,
        "assets": {name: dataclasses.asdict(asset) for name, asset in call.assets.items()},
        "cwd": call.cwd,
        "world_size": call.world_size,
        "for_torch": call.for_torch,
        "launch_s": call.launch_s,
    }
    if call.secrets:
        launch["params"] = {name: call.params[name] for name, value in point.params.items() if collect_secrets(value)}
        launch = insert_references(launch, call.secrets) | {"secrets": list(call.secrets)}
    null_types = {name: point.task.param(name).type.kind for name, value in call.params.items() if value is None}
    groups, step = result.allocations or Allocations([])
    return result.columns.known() | {
        "@params": json.dumps(point.params),
        "@types": json.dumps(null_types),
        "@metrics": json.dumps(result.metrics),
        "@stages": [stage._asdict() for stage in result.stages],
        "@series": [sample._asdict() for sample in result.series],
        "@ranks": [rank._asdict() for rank in result.ranks] if call.world_size else [],
        "@allocations": [group._asdict() for group in groups],
        "@step_memory": step and json.dumps(step._asdict()),
        "@inputs": inputs,
        "@machine": result.fingerprint,
        "@reusable": result.reusable and result.status in SETTLED and not result.columns.neighbour_oom,
        "@provenance": provenance,
        "@launch": json.dumps(launch),
        "@at_most": json.dumps(result.at_most) if result.at_most else None,
    }


def result_of(row: dict[str, Any]) -> TrialResult:
    """Without its log, its files, its series and its allocations."""
    return TrialResult(
        columns=Columns.from_row(row),
        metrics=json.loads(row["@metrics"]),
        stages=[StageFigures(**stage) for stage in row["@stages"]],
        at_most=json.loads(row["@at_most"] or "{}"),
    )


def call_in(row: dict[str, Any]) -> TaskCall:
    launch = json.loads(row["@launch"])
    secrets = _read_secrets(launch.get("secrets", []))
    launch = resolve_references(launch, secrets)
    task = TaskRef(**launch["task"])
    if task.built_in:  # its module may have moved since the row was stored
        task = locate.named_tasks().get(task.name, task)
    return TaskCall(
        task=task,
        arguments=launch["arguments"],
        assets={name: Asset(**asset) for name, asset in launch["assets"].items()},
        params=json.loads(row["@params"]) | launch.get("params", {}),
        cwd=launch["cwd"],
        world_size=launch.get("world_size"),
        for_torch=launch.get("for_torch"),
        launch_s=launch.get("launch_s"),
        secrets=secrets,
    )


def _read_secrets(variable_names: list[str]) -> dict[str, str]:
    if missing := [name for name in variable_names if name not in os.environ]:
        raise InputError(f"the trial's parameters contain secrets, which are not stored; export {', '.join(missing)}")
    return {name: os.environ[name] for name in variable_names}
