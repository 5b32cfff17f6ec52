"""Predictions of the built-in tasks, and the commands around them."""

import contextlib

import pytest
import reference_points
from reference_points import FIGURES
from support import DATA, invoke, result_of, rows, trial_of

import orchestrator
from orchestrator.commands.run_sweep import run_sweep
from orchestrator.executors.executor import Offer
from orchestrator.executors.local import LocalExecutor
from orchestrator.machine import hardware
from orchestrator.protocol.columns import BREAKDOWN
from orchestrator.sweep.load import load_sweep
from orchestrator.units import MIB

TASKS = DATA / "predicted_tasks.py"
TINY = "tinyllama-1.1b-chat"


@pytest.mark.parametrize(
    "params",
    [
        {"task": "train", "model": "olmoe-1b-7b", "method": "lora", "dtype": "float16", "card": "t4"},
        {"task": "generate", "model": "qwen3.5-9b", "new_tokens": 3},
        {"task": "train", "method": "qlora", "quantization": "nf4", "optimizer": "paged-adamw-8bit"},
        {"task": "train", "dtype": "float32", "autocast": "float16", "optimizer": "adafactor"},
    ],
    ids=["experts", "linear attention", "qlora", "mixed precision"],
)
def test_it_traces(params):
    layers = {"num_hidden_layers": 4 if "new_tokens" in params else 1}
    row = trial_of(predict=True, **{"model": "toy-llama", "seq_len": 64, "config": layers} | params).columns
    assert row["status"] == "ok", row["error"]
    assert row["weights_bytes"] < row["peak_allocated_bytes"] <= row["peak_reserved_bytes"]


def test_int8_stops_where_bitsandbytes_would_overflow():
    config = {"num_hidden_layers": 1, "intermediate_size": 2**16}
    settings = {"model": "toy-llama", "quantization": "int8", "config": config, "batch_size": 2}
    within, beyond = (trial_of("prefill", predict=True, seq_len=n, **settings) for n in (2**14 - 1, 2**14))
    assert (within.status, beyond.status) == ("ok", "skipped")
    assert beyond.at_most == {"seq_len": 2**14 - 1, "batch_size": 1}


def test_a_checkpoint_is_loaded_without_reading_it(here):
    from orchestrator.sweep.locate import presets

    (here / "config.json").write_text((presets()[TINY] / "config.json").read_text())
    (here / "model.safetensors").write_text("never opened")
    measured = reference_points.read(reference_points.PLAIN)
    (truth,) = (p for p in measured if (p["model"], p["task"], p.get("quantization")) == (TINY, "prefill", "nf4"))
    params = {"weights": "pretrained", "quantization": "nf4", "seq_len": 2048, "for_torch": "2.11"}
    row = trial_of("prefill", predict=True, model=str(here), **params)
    assert [row.columns[name] for name in FIGURES] == [truth[name] for name in FIGURES]


def test_replayed_steps_give_what_traced_ones_do():
    params = {"model": "qwen3-0.6b", "config": {"num_hidden_layers": 1}, "predict": True}
    replayed = trial_of("train", warmup=2, steps=3, autocast="float16", dtype="float32", **params)
    traced = trial_of(f"{TASKS}:training", predict=True, warmup=2, steps=3)
    assert replayed.stages == traced.stages
    assert [replayed.columns[name] for name in FIGURES] == [traced.columns[name] for name in FIGURES]


def test_cards_are_an_axis_and_rows_are_reused(here):
    words = ("predict", "prefill", "model=llama-3.1-8b", "dtype=float16", "card=t4,rtx-4090")
    small, large = rows(*words)
    assert [(r["source"], r["gpu_name"], r["status"]) for r in (small, large)] == [
        ("predicted", "t4", "oom"),
        ("predicted", "rtx-4090", "ok"),
    ]
    assert large["transformers_version"] and large["kv_cache_bytes"] == 2 * 32 * 1024 * 512 * 2
    assert (large["load_s"], large["peak_rss_bytes"]) == (None, None)
    assert large["tokens_per_s"] == pytest.approx(512 / large["step_s"])
    again = orchestrator.predict("prefill", {"model": "llama-3.1-8b", "dtype": "float16", "card": ["t4", "rtx-4090"]})
    assert again["row_id"].to_list() == [small["row_id"], large["row_id"]]


def test_a_search_by_prediction_alone(here):
    search = ("fit", f"{TASKS}:blocks", "--largest", "count", "--predict")
    refused = invoke(*search)
    assert refused.exit_code == 2 and "set card" in refused.stderr
    (answer,) = rows(*search, "memory_limit=100MiB")
    assert (answer["largest"], answer["first_oom"], answer["source"]) == (6, 7, "predicted")


class _CpuAsGpu(LocalExecutor):
    """Measures on the CPU, and claims a GPU."""

    source = "measured"

    def offer(self, point):
        return Offer(frozenset(), hardware.Gpu("NVIDIA Pretend", "GPU-0", 8192 * MIB, (8, 9)))

    def submit(self, job):
        self.ended = [(job, result_of(job.point))]

    def slots(self):
        return 1

    def collect(self, timeout):
        return self.ended


def test_a_measured_search_starts_at_the_prediction_and_survives_without_one(here, capsys, monkeypatch):
    monkeypatch.setattr(hardware, "cores", lambda: 1)  # a second warm server would only cost time
    sweep = {"task": f"{TASKS}:blocks", "params": {"memory_limit": "200MiB"}, "grid": {"picky": [False, True]}}
    loaded = load_sweep(sweep | {"largest": {"name": "count"}})
    run = run_sweep(loaded, lambda sweep, warn: contextlib.nullcontext(_CpuAsGpu(sweep)))
    plain, picky = run.results.tables["fits"].sort("picky").to_dicts()
    assert (plain["largest"], plain["probes"], picky["largest"]) == (12, 2, 12)
    assert picky["probes"] > 2 and "starts with no prediction" in capsys.readouterr().err
    assert set(orchestrator.load(loaded.options.out)["source"]) == {"measured"}


@pytest.mark.gpu
@pytest.mark.parametrize("params", [{"method": "qlora", "quantization": "nf4"}, {"optimizer": "adamw-8bit"}])
def test_this_gpu_measures_the_same(params):
    if hardware.look().gpus[0].capability != (9, 0):
        pytest.skip("the default card is a Hopper")
    measured, predicted = (
        trial_of("train", model="smollm2-135m", **params, **how).columns
        for how in ({"device": "cuda"}, {"predict": True})
    )
    for name in (*FIGURES, *BREAKDOWN):
        assert predicted[name] == pytest.approx(measured[name], rel=0.02), name
