"""Predictions against what an H100 allocated, with torch 2.11 and cuDNN 9.19."""

import json
from pathlib import Path

import pytest
from support import DATA, trial_of, write

from orchestrator.sweep.locate import presets

pytestmark = pytest.mark.usefixtures("here")

H100 = {"predict": True, "card": "h100", "for_torch": "2.11"}
TRAINING = Path(__file__).parents[1] / "scripts" / "data" / "training"

LAYERS = """
    import json, sys

    def task(trial, tests: str):
        sys.path.insert(0, tests)
        import recurrent_cases

        meter, seen = trial._recorder.meter, []
        for case in json.load(open(f"{tests}/data/recurrent.json")):
            work = recurrent_cases.forward(**case["layer"])
            meter.record(True)
            work()
            seen.append([size for _, size in meter.history().events if size > 0])
        trial.save("seen.json", seen)
"""


def peaks(outcome):
    assert outcome.status == "ok", outcome.log.decode()
    return outcome.columns["peak_allocated_bytes"], outcome.columns["peak_reserved_bytes"]


def test_recurrent_layers_allocate_what_cudnn_did():
    outcome = trial_of(f"{write('layers.py', LAYERS).resolve()}:task", tests=str(DATA.parent), **H100)
    assert outcome.status == "ok", outcome.log.decode()
    recorded = json.loads((DATA / "recurrent.json").read_text())
    for case, seen in zip(recorded, json.loads(outcome.files["seen.json"]), strict=True):
        # With a projection, the backward pass's share of the workspace is known only roughly.
        tolerance = 0.06 if "proj_size" in case["layer"] else 0.001
        assert seen == pytest.approx(case["allocations"], rel=tolerance, abs=512), case["layer"]


def test_a_tagger_with_packed_batches_and_dropout():
    assert peaks(trial_of("script", script=str(TRAINING / "tagger.py"), steps=2, **H100)) == (1999395840, 4223664128)


def test_a_saved_nf4_checkpoint_reserves_what_it_did():
    scheme = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    scheme |= {"bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}
    config = json.loads((presets()["qwen3-0.6b"] / "config.json").read_text()) | {"quantization_config": scheme}
    write("nf4/config.json", json.dumps(config))
    write("nf4/model.safetensors", "never opened")
    point = {"model": str(Path("nf4").resolve()), "weights": "pretrained", "batch_size": 2, "seq_len": 1024} | H100
    assert peaks(trial_of("prefill", **point)) == (862448640, 895483904)
    assert peaks(trial_of("train", method="qlora", **point)) == (13892098048, 15386804224)
