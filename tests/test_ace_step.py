import pytest
import torch
from study_support import run_task

from orchestrator.tasks.studies.ace_step.parts import PARTS, build_part

pytest.importorskip("diffusers")
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")

SMALL = {"sizes": "toy", "dtype": "float32", "duration_s": 2, "seq_len": 8, "chunk_frames": 2, "denoising_steps": 2}


def working_bytes(part, **settings):
    columns = run_task("ace-step-part", part=part, **SMALL | settings).columns
    return columns["peak_allocated_bytes"] - columns["weights_bytes"]


@pytest.mark.parametrize(
    ("part", "millions"),
    [
        *[
            ("dit", 1575),
            ("condition-encoder", 608),
            ("audio-tokenizer", 105),
            ("audio-detokenizer", 105),
            ("vae", 169),
        ],
        *[("text-encoder", 596), ("lm-0.6b", 663), ("lm-1.7b", 1854), ("lm-4b", 4190)],
    ],
)
def test_the_published_sizes(part, millions):
    net = build_part(part, None, False, torch.bfloat16, torch.device("meta"))
    assert round(sum(parameter.numel() for parameter in net.parameters()) / 1e6) == millions
    assert {parameter.dtype for parameter in net.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("part", "larger"),
    [
        ("dit", {"duration_s": 6}),
        ("dit", {"guidance": True}),
        ("condition-encoder", {"seq_len": 1100}),
        ("audio-tokenizer", {"duration_s": 6}),
        ("audio-detokenizer", {"duration_s": 6}),
        ("vae", {"chunk_frames": 16}),
        ("text-encoder", {"seq_len": 32}),
    ],
)
def test_each_part_really_runs(part, larger):
    assert working_bytes(part, **larger) > 1.4 * working_bytes(part) > 0


def test_an_lms_cache_is_measured():
    metrics = run_task("ace-step-part", part="lm-4b", **SMALL).metrics
    assert metrics == {"kv_stored_bytes": 2 * 2 * 16 * 4 * 8, "weights": "random"}


@pytest.mark.parametrize("part", ["dit", "vae", "text-encoder", "lm-0.6b"])
def test_a_checkpoint_takes_what_random_weights_take(part, tmp_path):
    build_part(part, None, True, torch.float32, torch.device("cpu")).save_pretrained(tmp_path / PARTS[part].folder)
    settings = SMALL | {"part": part, "dtype": "bfloat16"}
    loaded, random = (
        run_task("ace-step-part", checkpoint=str(tmp_path), **settings),
        run_task("ace-step-part", **settings),
    )
    assert (loaded.metrics["weights"], random.metrics["weights"]) == ("pretrained", "random")
    assert loaded.columns["weights_bytes"] > 0
    for name in ("weights_bytes", "peak_allocated_bytes"):
        assert loaded.columns[name] == pytest.approx(random.columns[name], rel=0.01)


def test_a_part_that_the_checkpoint_lacks_is_an_error_and_not_a_zero(tmp_path):
    outcome = run_task("ace-step-part", "error", part="lm-4b", checkpoint=str(tmp_path))
    assert "acestep-5Hz-lm-4B holds no config.json" in outcome.columns["error"]
