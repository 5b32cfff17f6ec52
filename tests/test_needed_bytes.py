"""How much a predicted OOM would need."""

import pytest
from support import invoke, rows, trial_of, write

from orchestrator.units import MIB

TASKS = """
    import torch

    def task(trial, then: str = "ends"):
        def take(size):
            return torch.empty(size * 2**20, dtype=torch.uint8, device=trial.device)

        if then == "caps":
            torch.cuda.set_per_process_memory_fraction(1e-4)
        take(40)  # it stays in the cache, which a cap makes the allocator give back
        held = take(60)
        if then == "catches":
            try:
                while True:
                    held = [held, take(2)]
            except torch.OutOfMemoryError:
                return
        take(50)
        if then == "fails":
            raise ValueError("later")
        if then == "doubles":
            while True:
                held = torch.cat([held, held])
"""


def predict(limit, **params):
    write("t.py", TASKS)
    return trial_of("t.py:task", predict=True, memory_limit=limit * MIB, **params).columns


@pytest.mark.parametrize(("limit", "close"), [(10, False), (70, False), (109, True)])
def test_it_is_what_is_held_at_once_and_not_what_would_be_reserved(here, limit, close):
    row = predict(limit)
    assert (row["status"], row["needed_bytes"], row["close"]) == ("oom", 110 * MIB, close)


@pytest.mark.parametrize(
    ("then", "status", "warns"),
    [("catches", "ok", False), ("caps", "oom", False), ("fails", "oom", True), ("doubles", "oom", True)],
)
def test_it_is_null_where_it_cannot_be_known(here, then, status, warns):
    row = predict(80, then=then)
    assert (row["status"], row["needed_bytes"]) == (status, None)
    assert ("how much it needs is not known" in (row["warnings"] or "")) == warns


@pytest.mark.parametrize(
    "job",
    [
        {"task": "train", "batch_size": 4, "seq_len": 512},
        {"task": "train", "seq_len": 512, "env": {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}},
        {"task": "train", "seq_len": 512, "world_size": 2, "parallel": "fsdp"},
        {"task": "generate", "batch_size": 64, "seq_len": 8, "new_tokens": 200},
    ],
    ids=["train", "expandable", "fsdp", "generate"],
)
def test_a_model_fits_under_that_cap_and_not_just_below(job):
    def under(limit):
        given = job | {"model": "smollm2-135m", "config": {"num_hidden_layers": 2}, "memory_limit": limit}
        return trial_of(predict=True, **given).columns

    needed = under(100 * MIB)["needed_bytes"]
    assert (under(needed)["status"], under(needed - 1)["status"]) == ("ok", "oom")


def test_a_long_generation_gets_a_cap_that_is_enough_and_says_how_little_might_do():
    job = {"model": "smollm2-135m", "batch_size": 16, "seq_len": 8, "new_tokens": 1000, "warmup": 0, "steps": 1}
    row = trial_of("generate", predict=True, memory_limit=300 * MIB, **job).columns
    assert "needed_bytes is enough, but as little as" in row["warnings"]
    assert trial_of("generate", predict=True, memory_limit=row["needed_bytes"], **job).status == "ok"


def test_show_names_the_smallest_card_with_that_much(here):
    write("t.py", "import torch\ndef task(trial, gib: int): torch.empty(gib * 2**28, device=trial.device)")
    found = rows("predict", "t.py:task", "gib=30,500", "card=t4")
    said = [" ".join(invoke("show", "results/task", row["trial_id"]).stdout.split()) for row in found]
    assert "fit under a cap of 30.00 GiB. The smallest card with that much is rtx-5090" in said[0]
    assert "No known card has that much" in said[1]
    assert "500.00 GiB" in invoke("show", "results/task").stdout
