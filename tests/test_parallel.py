"""The built-in tasks and users' scripts, spread over ranks: on a CPU with gloo, with emulated peers, and predicted."""

from pathlib import Path

import pytest
import reference_points
from support import assert_breakdown_is_sound, trial_of, write
from training_scripts import save_model
from transformers import AutoConfig

from orchestrator.sweep.locate import presets

SCRIPTS = Path(reference_points.RANKS).with_name("ranks")
SMALL = {"model": "toy-llama", "seq_len": 16, "dtype": "float32", "warmup": 2, "steps": 1}
WEIGHTS = 656_000 * 4
PREDICTED = {"predict": True, "card": "h100"}

AGREES = """
    import torch, transformers
    from orchestrator.tasks.chunked_loss import chunked_loss
    from orchestrator.tasks.models import load_model
    from orchestrator.tasks.parallel import Split
    from orchestrator.tasks.quantize import Scheme

    def task(trial, folder: str, parallel: str, scheme: str = "none", chunked: bool = False):
        '''How far the spread model's logits and gradients are from those of the whole one.'''
        split = Split(trial, parallel, prepare=lambda model, _: model)
        spread, whole = (load_model(trial, folder, "pretrained", "float32", Scheme(scheme), split=s)[0]
                         for s in (split, None))
        batches = torch.arange(trial.world_size * 8).view(-1, 1, 8)
        own = batches[0 if parallel == "tp" else trial.rank]
        inputs = {"input_ids": own, "labels": own}
        with torch.no_grad():
            errors = [(split.outermost(own).logits - whole(own).logits).abs().max()]
        if parallel != "tp" and scheme == "none":
            (chunked_loss(spread, split.outermost, inputs) if chunked else split.outermost(**inputs).loss).backward()
            whole(input_ids=batches[:, 0], labels=batches[:, 0]).loss.backward()
            for ours, theirs in zip(spread.parameters(), whole.parameters(), strict=True):
                gradient = ours.grad.full_tensor() if parallel == "fsdp" else ours.grad
                errors.append((gradient - theirs.grad).abs().max())
        return {"error_of_rank": max(errors)}
"""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel") / "toy"
    save_model(folder, AutoConfig.from_pretrained(presets()["toy-llama"]), with_weights=True)
    write(folder.with_name("agrees.py"), AGREES)
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {"parallel": "ddp", "world_size": 2},
        {"parallel": "fsdp", "world_size": 3},
        {"parallel": "fsdp", "world_size": 2, "chunked": True},
        {"parallel": "fsdp", "world_size": 3, "scheme": "nf4"},
        {"parallel": "tp", "world_size": 2},
    ],
    ids=str,
)
def test_a_spread_checkpoint_computes_what_the_whole_one_does(checkpoint, settings):
    outcome = trial_of(f"{checkpoint.with_name('agrees.py')}:task", folder=str(checkpoint), **settings)
    assert outcome.status == "ok", outcome.log.decode()
    assert outcome.metrics["error_of_rank"] < 1e-5


@pytest.mark.parametrize("how", [{}, {"peers": "emulated"}, PREDICTED], ids=["real", "emulated", "predicted"])
def test_the_breakdown_names_shards_gathered_weights_and_buffers(how):
    sharded = trial_of("train", **SMALL, world_size=4, parallel="fsdp-no-reshard", optimizer="sgd", **how).columns
    assert sharded["sharded_weights_bytes"] == pytest.approx(WEIGHTS / 4, rel=0.01)
    assert WEIGHTS / 3 < sharded["gathered_bytes"] <= WEIGHTS * 1.01 and sharded["communication_bytes"] > 0
    assert_breakdown_is_sound(sharded)
    replicated = trial_of("train", **SMALL, world_size=2, **how).columns
    assert (replicated["communication_bytes"], replicated["sharded_weights_bytes"]) == (WEIGHTS, 0)
    assert_breakdown_is_sound(replicated)


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("train", {"parallel": "fsdp", "method": "qlora", "quantization": "nf4", "checkpointing": True}),
        ("train", {"parallel": "fsdp", "autocast": "float16", "accumulation": 2}),
        ("train", {"parallel": "fsdp-no-reshard", "method": "lora", "offload": True, "accumulation": 2}),
        ("train", {"method": "lora", "accumulation": 2}),
        ("generate", {"new_tokens": 3}),
    ],
    ids=str,
)
def test_a_setting_runs_with_real_ranks_with_emulated_peers_and_predicted(task, settings):
    ways = ({}, {"peers": "emulated"}, PREDICTED)
    real, emulated, predicted = (trial_of(task, **SMALL | settings, world_size=2, **how).columns for how in ways)
    assert [row["status"] for row in (real, emulated, predicted)] == ["ok"] * 3, real["error"] or predicted["error"]
    # Not the peak: gloo's threads let go of a buffer at moments that differ from run to run.
    for name in ("weights_bytes", "sharded_weights_bytes", "adapter_bytes"):
        assert emulated[name] == real[name]
    assert predicted["total_parameters"] == real["total_parameters"] >= WEIGHTS / 4
    assert_breakdown_is_sound(real)
    tokens = 3 if task == "generate" else 16 * 2 * settings.get("accumulation", 1)
    assert real["tokens_per_s"] * real["step_s"] == pytest.approx(tokens)


def test_a_sharded_checkpoint_never_has_to_fit_whole(checkpoint):
    given = SMALL | {"model": str(checkpoint), "world_size": 8, "peers": "emulated", "parallel": "fsdp"}
    assert trial_of("prefill", **given).columns["load_peak_bytes"] < WEIGHTS / 7


def test_offload_reports_the_hosts_share_also_with_one_gpu():
    one, four = (trial_of("train", **SMALL, offload=True, **PREDICTED, **ranks).columns
                 for ranks in ({}, {"world_size": 4, "parallel": "fsdp"}))  # fmt: skip
    assert one["offloaded_bytes"] == pytest.approx(4 * WEIGHTS, rel=0.001)  # weights, gradients and two moments
    assert four["offloaded_bytes"] == pytest.approx(WEIGHTS, rel=0.001)
    assert one["weights_bytes"] <= 1024 and one["optimizer_bytes"] == 0


@pytest.mark.parametrize(
    ("task", "settings", "reason"),
    [
        ("prefill", {"world_size": 4}, "cannot split 2 heads among 4 ranks"),
        ("prefill", {"model": "toy-qwen3.5"}, "a layer has no self_attn.q_proj"),
        ("prefill", {"quantization": "nf4"}, "tp cannot split nf4"),
        ("train", {"parallel": "tp"}, "tp is for prefill and generate"),
        ("train", {"offload": True}, "set parallel=fsdp"),
        ("train", {"parallel": "fsdp", "method": "lora", "quantization": "int8"}, "cannot shard int8"),
        ("train", {"parallel": "fsdp", "optimizer": "adamw-8bit"}, "cannot update FSDP's shards"),
    ],
)
def test_a_split_that_cannot_exist_is_skipped(task, settings, reason):
    outcome = trial_of(task, **SMALL | {"world_size": 2} | settings)
    assert outcome.status == "skipped" and reason in outcome.columns["error"]


def small_reference_points():
    points = reference_points.read(reference_points.RANKS)
    return [point for point in points if point["peers"] == "emulated" and not point["model"].startswith("llama")]


@pytest.mark.parametrize("point", small_reference_points(), ids=reference_points.label)
def test_it_is_predicted_to_the_byte(point, tmp_path):
    row = trial_of(predict=True, **reference_points.case(point, tmp_path) | {"warmup": 2}).columns
    assert reference_points.outcome(row) == reference_points.expected_prediction(point), row["error"]


@pytest.mark.parametrize("how", [{}, {"peers": "emulated"}, PREDICTED], ids=["real", "emulated", "predicted"])
@pytest.mark.parametrize(
    ("script", "args", "column"),
    [
        ("torchrun_ddp", "", "communication_bytes"),
        ("torchrun_fsdp", "MODEL {trial_dir}", "sharded_weights_bytes"),
        ("trainer", "MODEL --output_dir {trial_dir} --per_device_train_batch_size 1", "communication_bytes"),
    ],
)
def test_a_script_for_torchrun_runs_unchanged(checkpoint, script, args, column, how):
    given = {"script": str(SCRIPTS / f"{script}.py"), "args": args.replace("MODEL", str(checkpoint))}
    outcome = trial_of("script", **given, world_size=2, warmup=2, steps=1, **how)
    assert (outcome.status, outcome.columns["stopped_early"]) == ("ok", True), outcome.log.decode()
    assert outcome.columns[column] > 0


def test_accelerates_config_is_followed_and_a_cpu_says_that_it_cannot(checkpoint):
    given = {"script": str(SCRIPTS / "accelerated.py"), "args": str(checkpoint), "warmup": 2, "steps": 1}
    given |= {"accelerate_config": str(SCRIPTS / "fsdp.yaml"), "world_size": 4, "peers": "emulated"}
    predicted = trial_of("script", **given, **PREDICTED)
    assert b"FSDP 4 bf16" in predicted.log
    assert predicted.columns["sharded_weights_bytes"] == pytest.approx(WEIGHTS / 4, rel=0.01)
    assert "accelerate has no FSDP on a CPU" in trial_of("script", **given).columns["warnings"]


def test_trainers_fsdp_is_predicted_through_a_save(checkpoint):
    args = f"{checkpoint} --output_dir {{trial_dir}} --fsdp --save_steps 2 --max_steps 3"
    outcome = trial_of("script", script=str(SCRIPTS / "trainer.py"), args=args, until="end", world_size=8, **PREDICTED)
    assert outcome.status == "ok", outcome.log.decode()
    assert outcome.columns["sharded_weights_bytes"] == pytest.approx(WEIGHTS / 8, rel=0.03)


def test_a_script_that_joins_no_group_or_another_size_says_so(here):
    alone = write("alone.py", "import torch; torch.ones(4)").resolve()
    assert "never joined" in trial_of("script", script=str(alone), world_size=2).columns["warnings"]
    source = "import torch; torch.distributed.init_process_group('gloo', 'tcp://localhost:1', rank=0, world_size=8)"
    fixed = trial_of("script", script=str(write("fixed.py", source).resolve()), world_size=2, peers="emulated")
    assert "asks for 8 ranks, and world_size is 2" in fixed.columns["error"]
