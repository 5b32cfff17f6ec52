"""Results folders made through the real store, with figures that a test chooses."""

import itertools
import json
import secrets
from datetime import UTC, datetime

from orchestrator import digests
from orchestrator.protocol.answers import SearchAnswer
from orchestrator.protocol.columns import OWN
from orchestrator.protocol.task import COMMON
from orchestrator.results import layout, parts, tables
from orchestrator.results.store import open_store

MIB, GIB = 2**20, 2**30
MARKUP = "</script><b>"
_USUAL = {
    "task": "train",
    "sweep": "demo",
    "status": "ok",
    "source": "measured",
    "device": "cuda",
    "gpu_name": "NVIDIA L4",
    "gpu_total_bytes": 22 * GIB,
    "node": "worker-1",
    "torch_version": "2.13.0",
    "started_at": datetime(2026, 1, 2, tzinfo=UTC),
}


def trial(params, stages=(), series=(), ranks=(), **figures):
    """A stored row. Of `figures`, those that are not vramsweep's own columns are the task's metrics."""
    row = _USUAL | {name: value for name, value in figures.items() if name in OWN}
    trial_id = digests.of_value([row["task"], params])
    params = params | {name: param.default for name, param in COMMON.items() if name not in params}
    return row | {
        "row_id": f"{trial_id}-{secrets.token_hex(4)}",
        "trial_id": trial_id,
        "@params": json.dumps(params),
        "@types": "{}",
        "@metrics": json.dumps({name: value for name, value in figures.items() if name not in OWN}),
        "@stages": list(stages),
        "@ranks": list(ranks),
        "@series": [{"name": name, "step": step, "value": value} for name, step, value in series],
    }


def training(batch_size, checkpointing, **figures):
    """Checkpointing halves the activations, and costs a third of the speed."""
    activations = batch_size * GIB // (2 if checkpointing else 1)
    params = {"checkpointing": checkpointing, "batch_size": batch_size, "card": "t4"} | figures.pop("params", {})
    usual = {"cap_bytes": 14 * GIB, "emulated": True}
    if activations > 10 * GIB:
        return trial(params, **usual | {"status": "oom", "stage": "backward"} | figures)
    usual |= {"peak_allocated_bytes": 2 * GIB + activations, "other_weights_bytes": 2 * GIB}
    usual |= {"activation_bytes": activations, "slack_bytes": 100 * MIB, "context_bytes": 600 * MIB, "step_s": 0.5}
    usual["tokens_per_s"] = (1000 + 100 * batch_size) * (2 / 3 if checkpointing else 1.0)
    usual["series"] = [("loss", step, 1 / (1 + step)) for step in range(5)]
    return trial(params, **usual | figures)


GRID = [training(size, flag) for size, flag in itertools.product((16, 1, 4), (False, True))]


def search(params, best, largest, **answer):
    """The answer of a search for the largest batch size, whose row at `largest` is `best`."""
    return {
        "search_id": digests.of_value([params, answer]),
        "position": 0,
        "sweep": "demo",
        "task": "train",
        "params": params | {name: param.default for name, param in COMMON.items() if name not in params},
        "searched": "batch_size",
        "largest": largest,
        "first_oom": (largest or 0) + 1,
        "limited_by": "memory" if largest else "nothing_fits",
        "probes": 2,
        "headroom": 0.0,
        "source": "measured",
        "row_id": best and best["row_id"],
    } | answer


def _table(rows):
    return parts.to_table([row | {"@sequence": number} for number, row in enumerate(rows)])


def results_of(rows, searches=()):
    """The tables, with no folder."""
    import polars as pl

    return tables.build(pl.from_arrow(_table(rows)), list(searches))


def folder_of(path, rows, searches=(), **manifest):
    with open_store(path, {"name": path.name} | manifest, print) as store:
        parts.write(path / layout.PARTS, "pack-000000000", _table(rows))
        for answer in searches:
            store.add_search(SearchAnswer(**answer))
    return path
