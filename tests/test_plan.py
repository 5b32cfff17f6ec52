"""`vramsweep plan`, with real predictions."""

import json
import re
import shlex

import pytest
from support import invoke, point_of, rows, vramsweep, write

import orchestrator
from orchestrator.protocol.cards import allocator_cap
from orchestrator.sweep.command_line import command_for
from orchestrator.tasks import trainer_arguments

OWN_TASK = """
    from typing import Annotated
    import torch
    from vramsweep.params import Batch, Free

    def work(trial, rows: Annotated[int, Batch()] = 1, copies: Annotated[int, Free(1, 4)] = 4, cost: int = 7):
        weights, x = torch.ones(256, 256, device=trial.device), torch.ones(rows, 256, 256, device=trial.device)
        timing = trial.measure(lambda: [x @ weights for _ in range(copies)])
        return {"tokens_per_s": timing.rate(rows * 256)}
"""


def test_choices_are_stored_rows_with_hours_and_the_cost_of_every_gpu(here):
    words = "train model=toy-llama card=l4,h100 world_size=2 parallel=ddp loss=full optimizer=adamw --global-batch 8"
    words += " --by cost --tokens 2B --price l4=0.1,h100=50 --format json"
    done = vramsweep("plan", *words.split())
    plan = json.loads(done.stdout)
    stored = {row["row_id"]: row for row in orchestrator.load("results/train").to_dicts()}
    assert (plan[0]["card"], plan[-1]["card"]) == ("l4", "h100")
    assert [row["cost"] for row in plan] == sorted(row["cost"] for row in plan)
    for row in plan:
        assert row["batch_size"] * row["accumulation"] * 2 == 8
        assert all(stored[row["row_id"]][name] == row[name] for name in ("tokens_per_s", "accumulation", "card"))
        assert row["hours"] == pytest.approx(2e9 / row["tokens_per_s"] / 3600)
        assert row["cost"] == pytest.approx(row["hours"] * 2 * {"l4": 0.1, "h100": 50}[row["card"]])
    command = next(line for line in done.stderr.splitlines() if "vramsweep run" in line)
    assert trial_ids(command) == [plan[0]["trial_id"]]
    assert f"per_device_train_batch_size={plan[0]['batch_size']}," in done.stderr
    assert "--nproc-per-node 2" in " ".join(done.stderr.split())


def trial_ids(command):
    listed = invoke(*shlex.split(command)[1:], "--dry-run", "--format", "json")
    assert listed.exit_code == 0, listed.output
    return [row["trial_id"] for row in json.loads(listed.stdout)]


def test_a_users_task_is_planned_by_its_markers_and_then_ranked_by_measurement(here):
    write("own.py", OWN_TASK)
    given = ("own.py:work", {"memory_limit": "128MiB", "card": "h100"})
    predicted = orchestrator.plan(*given, top=2, price={"h100": 1}, tokens=1e9)
    assert predicted["copies"][0] == 1 and predicted["rows"][0] > 1
    assert predicted["cost"][0] == 7 and predicted["_cost"][0] == pytest.approx(predicted["hours"][0])
    measured = orchestrator.plan(*given, top=2, measure=2, price={"h100": 1}, tokens=1e9, device="cpu")
    assert set(measured["trial_id"]) == set(predicted["trial_id"]) and set(measured["source"]) == {"measured"}
    assert measured["tokens_per_s"].is_sorted(descending=True)
    assert measured["_cost"].is_null().all()  # a CPU stood in for the card
    assert orchestrator.load("results/work", "history").is_empty()  # no prediction was made twice


def test_a_script_is_ranked_by_the_examples_in_its_step(here):
    write(
        "train.py",
        """
        import sys, torch
        net = torch.nn.Linear(256, 256).cuda()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(20):
            net(torch.ones(int(sys.argv[1]), 256, device="cuda")).sum().backward()
            optimizer.step()
        """,
    )
    plan = rows("plan", "script", "script=train.py", "args={batch}", "batch=1,64,16000000,32000000", "card=l4")
    assert [row["batch"] for row in plan] == [64, 1]
    assert plan[0]["samples_per_s"] == pytest.approx(64 / plan[0]["step_s"])
    assert len(orchestrator.load("results/script")) == 3
    said = vramsweep("plan", "script", "script=train.py", "args={n}", "n=1,64", "card=l4").stdout
    assert "steps_per_s ignores n" in said


def test_a_limit_on_latency_that_nothing_meets_is_an_answer(here):
    words = ("plan", "generate", "model=toy-llama", "card=h100", "seq_len=1", "new_tokens=8")
    limit = 0.7 * rows(*words, "batch_size=1")[0]["step_s"]
    said = vramsweep(*words, "--max-latency", f"{limit}s").stdout
    assert "Nothing fits. The nearest is batch_size=1: its step_s is" in said and "  new_tokens=4: " in said


def prose(text):
    return " ".join(text.split())


def test_what_the_headroom_or_the_global_batch_ruled_out_is_named(here):
    words = "train model=toy-llama card=h100 batch_size=1,2 loss=full optimizer=adamw checkpointing=false"
    words += " world_size=1,3 parallel=ddp --global-batch 2"
    large = max(row["peak_reserved_bytes"] for row in rows("plan", *words.split()))

    def said(peak):
        headroom = 1 - peak / allocator_cap(None, "h100")
        return prose(vramsweep("plan", *words.split(), "--headroom", f"{headroom:.12f}").stdout)

    assert "Left out, world_size=3: no batch_size there makes a global batch of 2." in (roomy := said(2 * large))
    assert "--headroom 0" not in roomy
    assert re.search(r"With --headroom 0, batch_size=2 accumulation=1 would be ≈\d+% faster", said(large - 2**20))


def test_where_nothing_fits_the_allocators_cache_is_not_passed_off_as_a_need(here):
    write(
        "grows.py",
        """
        import torch

        def work(trial):
            def step():
                for mib in range(100, 200, 10):
                    torch.empty(mib * 2**20, dtype=torch.uint8, device=trial.device).zero_()

            trial.measure(step)
        """,
    )
    said = prose(vramsweep("plan", "grows.py:work", "memory_limit=150MiB").stdout)
    assert "it takes 1.42 GiB" in said and "It would run under a cap of 190.0 MiB" in said


def test_predictions_are_printed_although_they_cannot_be_measured_here(here):
    write("own.py", OWN_TASK)
    words = ("plan", "own.py:work", "card=h100", "rows=1", "copies=1", "--measure", "1")
    done = vramsweep(*words, "gpu_type=H100", env={"CUDA_VISIBLE_DEVICES": ""}, code=2)
    assert "Predicted, the fastest first" in done.stdout
    assert "no usable GPU here" in prose(done.stderr) and "gpu_type: 'H100' was asked for" in prose(done.stderr)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("train", "needs a limit"),
        ("train card=t4,h100 --by cost --price h100=2", "--price t4=PER_GPU_HOUR"),
        ("train card=t4 --price t4", "as in h100=2.5"),
        ("train card=t4 --price t4=-1", "out of range"),
        ("train card=t4 --tokens lots", "--tokens"),
        ("train card=t4 --tokens inf", "out of range"),
        ("train card=t4 --measure 1 --device cuda", "has no working GPU"),
        ("train card=t4 --headroom 5", "write it as 5%"),
        ("train card=t4 task=train,prefill", "different tasks"),
        ("generate card=t4 --global-batch 8", "marks no batch with an accumulation"),
        ("train card=t4 world_size=2 peers=emulated --measure 1", "emulated peers"),
    ],
)
def test_bad_input_runs_nothing(here, monkeypatch, words, said):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = invoke("plan", *words.split(), "model=toy-llama")
    assert done.exit_code == 2 and said in done.stderr and not (here / "results").exists()


def test_the_command_that_measures_a_choice_gives_that_very_point(here):
    write("a b.py", "")
    points = [
        point_of("script", script="a b.py", args="--sizes 1,2 --name 'x y' {n}", n="12", memory_limit=10**9),
        point_of("train", model="toy-llama", method="lora", lora_targets=["q", "v"], config={"a": 1, "b": [2, 3]}),
        point_of("train", model="toy-llama", card="mine:20GiB:l4", world_size=2, memory_limit="3GiB", env={"A": "1"}),
    ]
    assert [trial_ids(command_for(point)) for point in points] == [[point.trial_id] for point in points]


def test_trainer_takes_the_arguments_for_every_optimizer():
    from transformers import TrainingArguments

    base = point_of("train", model="toy-llama", checkpointing=True, batch_size=3)
    for optimizer in base.task.params["optimizer"].type.choices:
        taken = TrainingArguments(**trainer_arguments.arguments(base.changed(optimizer=optimizer).params))
        assert taken.per_device_train_batch_size == 3
