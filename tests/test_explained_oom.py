"""What a user is told of a trial's memory: `show`, its changes, and a predicted snapshot."""

import pickle
import pickletools
import re

import pytest
from folders import folder_of, trial
from support import invoke, rows, vramsweep, write
from tiny_models import tiny
from torch.cuda import _memory_viz

from orchestrator import load
from orchestrator.analysis.remedies import remedies
from orchestrator.commands.try_changes import try_changes
from orchestrator.present.report.compose import compose
from orchestrator.protocol.columns import Columns
from orchestrator.results.folder import read_folder
from orchestrator.units import GIB, show_bytes, show_seconds

JOB = ("train", "model=smollm2-135m", "seq_len=1024", "card=h100")
EXPANDABLE = "env.PYTORCH_ALLOC_CONF=expandable_segments:True"


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    out = tmp_path_factory.mktemp("explained") / "out"
    found = rows("predict", *JOB, "batch_size=1,6", "memory_limit=7GiB", "--snapshot", "--out", out)
    assert [row["status"] for row in found] == ["ok", "oom"]
    return out, *found


def test_the_table_is_stored_and_queried(swept):
    out, fits, _ = swept
    table = load(out, "allocations")
    assert table.columns == ["row_id", "kind", "module", "line", "shape", "dtype", "count", "bytes"]
    sql = "select sum(bytes) as total from allocations join trials using (row_id) where status = 'ok'"
    assert rows("query", out, sql) == [{"total": fits["peak_allocated_bytes"]}]


def test_a_peak_is_told_by_kind(swept):
    out, fits, _ = swept
    text = invoke("show", out, fits["trial_id"]).stdout
    assert re.search(rf"logits +{show_bytes(3 * 1024 * 49152 * 4)}", text)
    assert re.search(r"saved for backward +\d", text)
    assert "loss=chunked, for the logits" in text
    assert "batch_size=" not in text.partition("To need less")[2]  # it is 1 already


def test_an_oom_is_told_down_to_the_line_with_what_to_change(swept):
    out, _, oom = swept
    text = invoke("show", out, oom["trial_id"]).stdout
    assert re.search(r"When memory ran out, 6\.\d\d GiB were reserved", text)
    assert re.search(r"30 x bfloat16 \[6, 1024, 1536\]\n +in model.layers.\*.mlp.\w+\n +at transformers/.*py:\d+", text)
    assert "checkpointing=true, for what is saved for backward" in text
    assert "batch_size=3 accumulation=2" in text
    told, _, log = text.partition("The log ends")
    assert "7.00 GiB allowed" in told and "The h100 has that much, but for memory_limit" in " ".join(told.split())
    assert "transformers/" in log
    assert "orchestrator/prediction" not in log


def test_the_report_says_of_an_oom_what_show_says(swept):
    out, _, oom = swept
    (whole,) = compose({"out": read_folder(out)}).sections[0].tables[0].wholes
    assert f"fit under a cap of {show_bytes(oom['needed_bytes'])}" in whole and "checkpointing=true, for" in whole


@pytest.mark.parametrize(
    ("figures", "card", "words"),
    [
        ({"stage": "load"}, None, "The model does not load"),
        ({"stage": "backward"}, None, "was not seen. To predict what would help: vramsweep show 'my runs'"),
        ({"needed_bytes": 98 * GIB}, "t4", "h200. A newer card has other attention kernels"),
        ({"needed_bytes": 98 * GIB}, "l4", "h200; its own kernels may need a little more"),
    ],
)
def test_an_oom_without_groups_still_gets_advice(here, figures, card, words):
    row = trial({"card": card}, status="oom", **figures)
    folder_of(here / "my runs", [row])
    assert words in " ".join(invoke("show", "my runs", row["trial_id"]).stdout.split())


def test_a_report_of_a_folder_and_its_copy_counts_no_block_twice(swept):
    out, fits, _ = swept
    alone, both = (compose(dict.fromkeys(names, read_folder(out))) for names in ("a", "ab"))
    assert both.sections[0].tables[0].wholes == alone.sections[0].tables[0].wholes
    (bars,) = (chart.spec["data"]["values"] for chart in both.charts if chart.name.endswith("breakdown"))
    assert [bar["total"] for bar in bars if "total" in bar] == [show_bytes(fits["peak_reserved_bytes"])] * 2


def tried(out, row):
    """The cells of each change, and what is said beside them."""
    done = vramsweep("show", out, row["trial_id"], "--try-changes", env={"COLUMNS": "200"})
    lines = (re.split("  +", line) for line in done.stdout.partition("Predicted on ")[2].splitlines()[1:])
    return {cells[0]: cells[1:] for cells in lines}, done.stderr


def test_each_change_is_predicted_as_predict_would(swept, here):
    out, _, oom = swept
    table, _ = tried(out, oom)
    plain, checkpointed = rows("predict", *JOB, "batch_size=6", "checkpointing=false,true")
    assert table["checkpointing=true"][:3] == [
        show_bytes(checkpointed["peak_allocated_bytes"]),
        show_bytes(checkpointed["peak_reserved_bytes"]),
        show_bytes(plain["peak_reserved_bytes"] - checkpointed["peak_reserved_bytes"]),
    ]
    assert table["checkpointing=true"][4:] == [f"{checkpointed['step_s'] / plain['step_s'] - 1:+.0%}", "yes"]
    assert (table["none"][-1], table["all of these"][-1]) == ("no", "yes")
    assert "loss=chunked" in table


def test_a_change_that_the_task_refuses_is_left_out_of_all(here):
    model = tiny(here / "llama", "llama", vocab_size=2000, num_hidden_layers=4)
    adapted_head = ("method=lora", "lora_targets=[q_proj,lm_head]")
    (row,) = rows(
        "predict", "train", f"model={model}", *adapted_head, "batch_size=64", "launch_s=0.001", "--out", "out"
    )
    table, said = tried("out", row)
    assert table["loss=chunked"] == ["skipped"] and "plain output layer" in said
    assert table["all of these"][0].endswith("iB")
    assert table["none"][2] == f"≈{show_seconds(row['step_s'])}"  # with the trial's own launch_s


MORE_ON_A_CPU = """
    import torch

    def task(trial, on_cpu: int, on_gpu: int):
        torch.empty((on_cpu if trial.device.type == "cpu" else on_gpu) * 2**20, dtype=torch.uint8, device=trial.device)
"""


def test_tried_changes_say_how_far_their_verdict_can_be_trusted(here):
    job = (f"{write('t.py', MORE_ON_A_CPU)}:task", "memory_limit=100MiB", "--device", "cpu", "--out", "out")
    fits, oom = rows("run", *job, "on_cpu=1,200", "on_gpu=100")
    table, said = tried("out", fits)
    assert table["none"][-1] == "barely" and "do not rely" not in said
    assert "predicted to fit, but the trial did not" in tried("out", oom)[1]


def test_changes_for_an_unknown_gpu_are_held_to_its_capacity(here, capsys):
    (row,) = rows("predict", f"{write('t.py', MORE_ON_A_CPU)}:task", "on_cpu=1", "on_gpu=5000", "--out", "out")
    row |= {"source": "measured", "status": "oom", "gpu_name": "Quadro P1000", "gpu_total_bytes": 4 * GIB}
    try_changes(here / "out", read_folder("out"), row)
    table, said = capsys.readouterr()
    assert table.split()[-1] == "no" and "Quadro P1000 is not a known card" in said


@pytest.mark.parametrize("words", [[], ["ID", "--format", "json"], ["ID", "--columns", "status"]])
def test_changes_are_tried_only_for_a_summary(swept, words):
    out, fits, _ = swept
    done = invoke("show", out, *(fits["trial_id"] if word == "ID" else word for word in words), "--try-changes")
    assert (done.exit_code, "one trial's summary" in done.stderr) == (2, True)


TRAIN = {"checkpointing": False, "loss": "full", "optimizer": "adamw", "batch_size": 9, "accumulation": 2}
EVERYTHING = ("saved_for_backward", "logits", "optimizer_temporaries", "fragmentation")


@pytest.mark.parametrize(
    ("row", "params", "kinds", "expected"),
    [
        (
            {"task": "train"},
            TRAIN,
            EVERYTHING,
            {"checkpointing=true", "loss=chunked", "optimizer=adamw-fused", EXPANDABLE, "batch_size=3 accumulation=6"},
        ),
        (
            {"task": "train", "allocator_config": "PYTORCH_ALLOC_CONF=expandable_segments:True"},
            {"checkpointing": True, "loss": "chunked", "optimizer": "adafactor", "batch_size": 1},
            EVERYTHING,
            set(),
        ),
        (
            {"task": "mine", "device": "cpu"},
            {"checkpointing": False, "batch_size": 9},
            EVERYTHING,
            {"checkpoint the layers", "compute the loss in chunks", "use a fused optimizer", "batch_size=4"},
        ),
        ({"task": "generate"}, {"batch_size": 8}, ("kv_cache", "logits"), {"batch_size=4"}),
        ({"task": "prefill"}, {"batch_size": 1, "seq_len": 4096}, ("activations",), {"prefill_chunk=512"}),
        ({"task": "prefill"}, {"batch_size": 1, "seq_len": 4096, "prefill_chunk": 64}, ("activations",), set()),
        ({"task": "generate"}, {"batch_size": 1, "seq_len": 64}, ("activations",), set()),
        ({"task": "train"}, TRAIN, ("weights",), set()),
        (
            {"task": "train", "model_class": "BertForMaskedLM"},
            {"batch_size": 1, "checkpointing": True},
            ("logits", "saved_for_backward"),
            {"compute the loss in chunks"},
        ),
    ],
)
def test_only_changes_that_are_open_and_would_help_are_named(row, params, kinds, expected):
    sizes = dict.fromkeys(EVERYTHING[1:], 2**20) | dict.fromkeys(kinds, GIB)
    assert set(map(str, remedies(Columns.of({"device": "cuda"} | row), params, sizes))) == expected


def check_snapshot(out, row):
    data = (out / "files" / row["row_id"] / "snapshot.pickle").read_bytes()
    # The viewer has its own unpickler, which knows only plain values.
    assert data[:2] == b"\x80\x04"
    assert not {"STACK_GLOBAL", "REDUCE"} & {opcode.name for opcode, _, _ in pickletools.genops(data)}
    snapshot = pickle.loads(data)
    assert "segments:" in _memory_viz.segsum(snapshot)  # it checks that each segment's blocks fill it
    live, allocated, reserved, highest = {}, 0, 0, 0
    for entry in snapshot["device_traces"][0]:
        if entry["action"] == "alloc":
            assert live.setdefault(entry["addr"], entry) is entry
            highest = max(highest, allocated := allocated + entry["size"])
        elif entry["action"] == "free_completed":
            allocated -= live.pop(entry["addr"])["size"]
        elif entry["action"].startswith("segment"):
            reserved += entry["size"] * (1 if entry["action"] in ("segment_alloc", "segment_map") else -1)
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    assert {block["address"] for block in blocks if block["state"] == "active_allocated"} == live.keys()
    assert reserved == sum(segment["total_size"] for segment in snapshot["segments"])
    return snapshot, highest, reserved


def test_a_predicted_snapshot_is_the_trial_as_pytorchs_viewer_reads_it(swept):
    out, fits, oom = swept
    snapshot, highest, reserved = check_snapshot(out, fits)
    assert highest == pytest.approx(fits["peak_allocated_bytes"], rel=0.02)  # the trace has no padding
    assert reserved == fits["peak_reserved_bytes"]
    frames = [frame for entry in snapshot["device_traces"][0] for frame in entry["frames"]]
    assert any(f["name"] == "saved for backward of model.layers.29.mlp.up_proj" and f["line"] for f in frames)
    snapshot, _, reserved = check_snapshot(out, oom)
    assert snapshot["device_traces"][0][-1]["action"] == "oom"
    assert f"{reserved} reserved" in oom["error"]


def test_each_card_gets_its_snapshot_with_expandable_segments_too(here):
    found = rows("predict", "generate", "model=toy-llama", "new_tokens=60", "card=l4,h100", EXPANDABLE, "--snapshot")
    for row in found:
        assert check_snapshot(here / "results/generate", row)[2] == row["peak_reserved_bytes"]
