"""Real ranks with gloo, and rank 0 with emulated peers: what a task gets, and how each fault ends the trial."""

import json
import os
import tempfile
from pathlib import Path

import polars as pl
import psutil
import pytest
from support import invoke, living, point_of, rows, trial_of, vramsweep, write

from orchestrator.errors import InputError

TASKS = """
    import json, os, signal, subprocess, time
    from pathlib import Path
    import psutil, torch
    import torch.distributed as dist

    def trains(trial):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        before = model.module.weight.clone()
        loss = model(torch.full((2, 8), trial.rank + 1.0)).square().mean()
        loss.backward()
        optimizer.step()
        trial.log("loss", loss)
        trial.log("seen", 2)
        trial.save(f"rank{trial.rank}", model.module.weight.tolist())
        held = torch.empty(2**20 * (trial.rank + 1), dtype=torch.uint8)
        dist.all_reduce(total := torch.tensor(trial.rank + 1))
        listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        moved = not torch.equal(before, model.module.weight)
        return dict(of=trial.rank, size=trial.world_size, total=total, loss=loss, moved=moved, listening=listening)

    def fails(trial, how: str, pids: str):
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        Path(pids, str(trial.rank)).write_text(json.dumps([os.getpid(), child.pid]))
        dist.barrier()
        if trial.rank == 1:
            try:
                if how.startswith("oom"):
                    with trial.stage("grow"):
                        torch.empty(2**30)
                if how == "raise":
                    raise ValueError("bad batch")
                if how == "exit":
                    os._exit(3)
                if how == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(600)
            finally:
                if how == "oom, leaving":  # its peers fail first
                    dist.destroy_process_group()
                    time.sleep(0.3)
                if how == "oom, waiting":
                    time.sleep(600)
        dist.all_reduce(torch.ones(1))

    def collectives(trial):
        own, size = torch.arange(6.0), trial.world_size
        results = {name: torch.empty(count) for name, count in dict(gather=6 * size, scatter=6 // size, swap=6).items()}
        dist.all_gather_into_tensor(results["gather"], own)
        dist.reduce_scatter_tensor(results["scatter"], own.clone())
        dist.all_to_all_single(results["swap"], own)
        for name in ("SUM", "MAX"):
            dist.all_reduce(results.setdefault(name, own.clone()), getattr(dist.ReduceOp, name))
        dist.all_gather_object(objects := [None] * size, {"n": 1})
        pair = dist.new_group([0, 1], backend="gloo")
        if trial.rank < 2:
            dist.all_reduce(results.setdefault("pair", own.clone()), group=pair)
        return {name: each.tolist() for name, each in results.items()} | {"objects": str(objects)}

    def own(trial, world_size: int = 1):
        return {"got": world_size, "ranks": trial.world_size, "group": dist.is_initialized()}

    def anything(trial, **params):
        return {"got": params["world_size"], "ranks": trial.world_size}

    def reports(trial):
        return {"world_size": 8, "peers": "friends", "group": dist.is_initialized()}
"""


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write(tmp_path_factory.mktemp("ranks") / "t.py", TASKS)


def test_the_ranks_end_a_step_with_equal_weights_and_the_row_has_the_highest_memory(here, tasks):
    one, three = rows("run", f"{tasks}:trains", "world_size=1,3", "--out", "o")
    assert (one["total"], one["size"], one["world_size"], one["peers"]) == (1, 1, 1, "real")
    assert (three["status"], three["of"], three["total"], three["moved"]) == ("ok", 0, 6, True)
    weights = [json.loads(Path(f"o/files/{three['row_id']}/rank{rank}").read_text()) for rank in range(3)]
    assert weights[0] == weights[1] == weights[2]
    assert set(three["listening"]) == {"127.0.0.1"}
    ranks = pl.read_parquet("o/ranks.parquet").filter(row_id=three["row_id"])
    assert ranks.select("rank", "status").rows() == [(0, "ok"), (1, "ok"), (2, "ok")]
    assert [peak // 2**20 for peak in ranks["peak_allocated_bytes"]] == [1, 2, 3]
    assert three["peak_allocated_bytes"] == ranks["peak_allocated_bytes"].max()
    assert len(pl.read_parquet("o/series.parquet").filter(row_id=three["row_id"])) == 2
    assert "Ranks" in invoke("show", "o", three["trial_id"]).stdout
    again = rows("run", f"{tasks}:trains", "world_size=1,3", "--out", "o")
    assert [row["row_id"] for row in again] == [one["row_id"], three["row_id"]]


@pytest.mark.parametrize(
    ("how", "status", "said"),
    [
        ("oom", "oom", "rank 1: OutOfMemoryError"),
        ("oom, leaving", "oom", "rank 1: OutOfMemoryError"),
        ("oom, waiting", "oom", "rank 1: Out of memory"),
        ("raise", "error", "rank 1: ValueError: bad batch"),
        ("exit", "crashed", "rank 1: exited with code 3"),
        ("kill", "crashed", "rank 1: killed by SIGKILL"),
        ("hang", "timeout", "still running"),
    ],
)
def test_one_ranks_fault_is_the_trials_and_leaves_nothing(here, tasks, monkeypatch, how, status, said):
    monkeypatch.setattr(tempfile, "tempdir", str(here))
    timeout = 5 if how in ("hang", "oom, waiting") else 300
    outcome = trial_of(f"{tasks}:fails", timeout=timeout, how=how, pids=str(here), world_size=3, memory_limit="1GiB")
    assert (outcome.status, outcome.columns["error"][: len(said)]) == (status, said), outcome.log.decode()
    assert outcome.ranks[1].status == status
    assert outcome.columns["wall_s"] < 300
    assert outcome.columns["stage"] == ("grow" if status == "oom" else None)
    pids = [pid for rank in range(3) for pid in json.loads((here / str(rank)).read_text())]
    assert not living(psutil.Process(pid) for pid in pids if psutil.pid_exists(pid))
    assert sorted(os.listdir(here)) == ["0", "1", "2"]


def test_emulated_peers_answer_as_real_ones_with_the_same_values_do(tasks):
    real, emulated = (trial_of(f"{tasks}:collectives", world_size=3, peers=peers) for peers in ("real", "emulated"))
    assert real.metrics["SUM"] == [0, 3, 6, 9, 12, 15]
    assert emulated.metrics == real.metrics


def test_with_emulated_peers_no_loss_is_reported_and_nothing_listens(tasks):
    outcome = trial_of(f"{tasks}:trains", world_size=512, peers="emulated")
    assert (outcome.metrics["size"], outcome.metrics["loss"], outcome.metrics["listening"]) == (512, None, [])
    assert [sample.name for sample in outcome.series] == ["seen"]
    assert "losses are left out" in outcome.columns["warnings"]


def test_a_task_keeps_its_own_use_of_the_names(tasks):
    assert trial_of(f"{tasks}:own", world_size=4).metrics == {"got": 4, "ranks": 1, "group": False}
    assert trial_of(f"{tasks}:anything", world_size=4).metrics == {"got": 4, "ranks": 1}
    assert trial_of(f"{tasks}:reports").metrics == {"world_size": 8, "peers": "friends", "group": False}
    with pytest.raises(InputError, match="has its own world_size"):
        point_of(f"{tasks}:own", peers="emulated")


def test_a_scripts_arguments_keep_their_own_use_of_the_names(here):
    script = write("s.py", "import os, sys; print(sys.argv[1:], 'RANK' in os.environ)").resolve()
    own = {"world_size": 4, "peers": "none", "accelerate_config": "./a//b"}
    outcome = trial_of("script", script=str(script), args="{world_size} {peers} {accelerate_config}", **own)
    assert outcome.log.decode() == "['4', 'none', './a//b'] False\n"


def test_the_defaults_change_no_id_and_survive_a_change():
    plain, one = point_of("train", model="toy-llama"), point_of("train", model="toy-llama", world_size=1, peers="real")
    assert one.trial_id == plain.trial_id
    assert (plain.world_size, one.changed(batch_size=2).world_size) == (None, 1)
    assert (one.value("parallel"), one.changed(world_size=2).value("parallel")) == (None, "ddp")


def test_a_card_leaves_room_for_nccl():
    caps = [point_of("train", model="toy-llama", card="t4", world_size=size).cap for size in (1, 2)]
    assert caps[0] - caps[1] >= 382 * 2**20


def test_more_ranks_than_any_node_has_room_for_are_refused_up_front(here):
    said = vramsweep("run", "train", "model=toy-llama", "world_size=2,4096", code=2).stderr
    assert "peers=emulated" in said and "vramsweep predict" in said and not os.listdir(here)
