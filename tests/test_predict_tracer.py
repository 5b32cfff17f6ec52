"""The tracer, through users' tasks in real forks."""

import pytest
from support import DATA, trial_of

from orchestrator.units import MIB


def predicted(name, **params):
    return trial_of(f"{DATA / 'predicted_tasks.py'}:{name}", predict=True, **params)


def test_a_storage_counts_from_its_birth_until_its_last_view_dies():
    outcome = predicted("lifetimes")
    figures = {
        name: (s["peak_allocated_bytes"] / MIB, s["allocated_bytes"] / MIB) for name, s in outcome.stages.items()
    }
    assert figures == {"load": (80, 16), "view": (48, 48), "elsewhere": (48, 16), "resize": (64, 48)}
    assert outcome.metrics == {"devices": ["cuda:0", "meta", "cpu"], "seen": 48 * MIB}
    assert outcome.columns["peak_reserved_bytes"] == 96 * MIB
    assert [name for name, stage in outcome.stages.items() if stage["seconds"] is None] == ["load"]


def test_a_resized_storage_takes_its_new_block_before_it_frees_the_old():
    stages = predicted("resized_storage").stages
    figures = {name: (s["peak_allocated_bytes"] / MIB, s["allocated_bytes"] / MIB) for name, s in stages.items()}
    assert figures == {"to 0": (16, 0), "to 32": (32, 32), "to 16": (48, 16), "gone": (16, 0)}
    assert predicted("resized_storage", memory_limit="40MiB").status == "oom"


def test_integers_have_their_values_and_are_worked_out_only_when_read():
    assert predicted("integers").metrics == {"lengths": [13, 21, 34], "rows": 6, "huge": 200_000}


def test_a_model_that_is_moved_trained_and_logged():
    outcome = predicted("tied")
    row = outcome.columns
    assert row["status"] == "ok", row["error"]
    assert (row["weights_bytes"], row["other_weights_bytes"], row["optimizer_bytes"]) == (MIB, MIB, 2 * MIB)
    assert outcome.metrics == {
        "loss": None,
        "logits": None,
        "dtypes": ["torch.float16", "torch.float32"],
        "own_s": None,
    }
    assert not outcome.series


def test_the_card_decides_the_workspaces():
    outcomes = [predicted("tied", card=card, for_torch="2.14") for card in ("h100", "rtx-4090")]
    large, small = (outcome.columns["peak_allocated_bytes"] for outcome in outcomes)
    assert large - small == 2 * (32 * MIB - 8_519_680)  # backward has a thread, and so a cached workspace, of its own


def test_every_step_of_a_users_task_is_traced():
    assert predicted("leak", warmup=3, steps=4).columns["peak_allocated_bytes"] == 7 * 16 * MIB


@pytest.mark.parametrize(
    ("count", "status", "close"), [(97, "ok", False), (100, "ok", True), (101, "oom", True), (103, "oom", False)]
)
def test_a_verdict_near_the_cap_is_close(count, status, close):
    row = predicted("blocks", count=count, memory_limit="1600MiB").columns
    assert (row["status"], row["close"]) == (status, close)
    if status == "oom":
        assert (row["stage"], row["oom_requested_bytes"], row.get("peak_allocated_bytes")) == ("fill", 16 * MIB, None)


def test_a_tensor_subclass_sees_its_views():
    assert predicted("subclass").metrics == {"seen": "t.default"}


def test_a_repeated_call_keeps_its_forward_mode_derivative():
    assert predicted("dual_numbers").metrics == {"has_tangent": True}


def test_weights_that_are_not_drawn_still_decide_later_random_numbers():
    lazy, eager = (predicted("host_weights", lazily=lazily).metrics for lazily in (True, False))
    assert (lazy["drawn"], eager["drawn"], lazy["next"]) == (False, True, eager["next"])


def test_a_task_that_never_uses_the_device_is_told_so():
    assert "nothing on trial.device" in predicted("idle").columns["warnings"]


@pytest.mark.parametrize(
    ("what", "why"),
    [
        ("shape", "a shape depends on values"),
        ("swallowed", "a shape depends on values"),
        ("custom", "mine.double.default is a custom kernel"),
        ("compile", "torch.compile"),
        ("solver", "cuSOLVER"),
        ("graph", "graph"),
        ("second", "only one GPU"),
        ("thread", "thread"),
    ],
)
def test_what_cannot_be_traced_is_an_error_with_no_peak(what, why):
    row = predicted("untraceable", what=what).columns
    assert (row["status"], row.get("peak_allocated_bytes"), row.get("peak_reserved_bytes")) == ("error", None, None)
    assert why in row["error"]


def test_the_allocator_settings_are_followed_or_refused(monkeypatch):
    from orchestrator.prediction.allocator.expandable import ExpandableAllocator
    from orchestrator.prediction.allocator.settings import make_allocator
    from orchestrator.prediction.errors import Untraceable

    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments: True")
    assert isinstance(make_allocator(None), ExpandableAllocator)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True,max_split_size_mb:128")
    with pytest.raises(Untraceable, match="max_split_size_mb"):
        make_allocator(None)
