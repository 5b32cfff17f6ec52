"""A checkpoint that is already quantised keeps its scheme."""

import json
from pathlib import Path

import pytest
import torch
from support import assert_breakdown_is_sound, both_ways, predicted_script, printed, trial_of, write

from orchestrator.tasks.quantize import too_little_packed

pytestmark = pytest.mark.usefixtures("here")

WIDTH = 1024
LLAMA = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
    "vocab_size": 64,
    "dtype": "bfloat16",
}
MATRIX, MATRICES = WIDTH * WIDTH, 7  # four for attention, and three for the MLP
MIXTURE = LLAMA | {"num_key_value_heads": 8, "head_dim": 128, "num_local_experts": 4, "num_experts_per_tok": 2}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
NF4 |= {"quant_method": "bitsandbytes", "bnb_4bit_compute_dtype": "bfloat16"}


def compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups, "ignore": ["lm_head"]}


def folder(scheme, config=LLAMA, name="model"):
    write(f"{name}/config.json", json.dumps(config | ({"quantization_config": scheme} if scheme else {})))
    return str(Path(name).resolve())


def ok(task, model, **params):
    outcome = trial_of(task, model=model, **{"seq_len": 8, "steps": 1, "predict": True} | params)
    assert outcome.status == "ok", outcome.log.decode()
    assert_breakdown_is_sound(outcome.columns)
    return outcome.columns


@pytest.mark.parametrize(
    ("scheme", "bits_a_weight"),
    [
        (AWQ, 4 + (16 + 4) / 128),  # a scale and a zero for each group
        ({"quant_method": "gptq", "bits": 3, "group_size": 32}, 3 + (16 + 3) / 32 + 32 / WIDTH),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8 + (16 + 8 + 32) / WIDTH),
        (FP8, 8 + 32 / 128**2),
        ({"quant_method": "fbgemm_fp8"}, 8 + 32 / WIDTH),
        (compressed("pack-quantized", num_bits=4, group_size=64), 4 + 16 / 64),
        (compressed("pack-quantized", num_bits=4, group_size=64, symmetric=False), 4 + (16 + 4) / 64),
        (compressed("float-quantized", num_bits=8, strategy="channel"), 8 + 16 / WIDTH),
        (compressed("nvfp4-pack-quantized", num_bits=4, group_size=16), 4 + 8 / 16),
    ],
)
def test_the_packed_size_is_the_formats_own(scheme, bits_a_weight):
    row, plain = ok("prefill", folder(scheme)), ok("prefill", folder(None, name="plain"))
    assert row["packed_weights_bytes"] / MATRICES == pytest.approx(MATRIX * bits_a_weight / 8, abs=512)  # one block
    assert row["other_weights_bytes"] == plain["other_weights_bytes"] - MATRICES * MATRIX * 2
    assert (row["stored_quantization"], row["total_parameters"]) == (scheme["quant_method"], plain["total_parameters"])
    assert "not the scheme's kernels" in row["warnings"] and plain["stored_quantization"] is None
    assert (row["step_s"], row["device_s"], row["tokens_per_s"]) == (None,) * 3 and plain["tokens_per_s"] > 0


@pytest.mark.parametrize(
    ("scheme", "packed"),
    [
        (AWQ | {"modules_to_not_convert": ["mlp"]}, 4),
        (AWQ | {"modules_to_not_convert": ["model.layers.*.self_attn.q_proj", "gate"]}, 6),
        (FP8 | {"ignored_layers": ["model.layers.0.mlp.down_proj"]}, 6),
        (compressed("int-quantized", num_bits=8) | {"ignore": ["lm_head", "re:.*[qk]_proj$"]}, 5),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*mlp.*": {}}}, 4),
    ],
)
def test_skipped_layers_stay_whole(scheme, packed):
    assert ok("prefill", folder(scheme))["other_weights_bytes"] // (2 * MATRIX) == MATRICES - packed


@pytest.mark.parametrize(
    ("kind", "scheme", "matrices", "bits_a_weight"),
    [("gpt_oss", {"quant_method": "mxfp4"}, 4 * 3, 4 + 8 / 32), ("mixtral", FP8, 4 * 3 + 4, 8)],
)
def test_a_mixtures_experts_are_packed(kind, scheme, matrices, bits_a_weight):
    config = MIXTURE | {"model_type": kind}
    row, plain = ok("generate", folder(scheme, config)), ok("prefill", folder(None, config, "plain"))
    assert row["packed_weights_bytes"] == pytest.approx(matrices * MATRIX * bits_a_weight / 8, rel=0.001)
    assert row["total_parameters"] == plain["total_parameters"]


@both_ways
@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_adapters_train_on_packed_weights_and_full_training_is_skipped(how, method):
    model, how = folder(AWQ), {"predict": False, "dtype": "float32"} | how
    row = ok("train", model, method=method, **how)
    assert row["trainable_parameters"] == 4 * 2 * 16 * WIDTH and row["optimizer_bytes"] > 0
    assert "awq weights cannot be trained" in trial_of("train", model=model, **how).columns["error"]


@both_ways
def test_a_config_in_nf4_is_the_plain_model_with_that_quantization(how):
    how = {"predict": False} | how
    stored, plain = (
        ok("prefill", folder(NF4), **how),
        ok("prefill", folder(None, name="plain"), quantization="nf4", **how),
    )
    names = ("weights_bytes", "packed_weights_bytes", "peak_allocated_bytes", "total_parameters")
    assert [stored[name] for name in names] == [plain[name] for name in names]
    assert (stored["stored_quantization"], plain["stored_quantization"]) == ("nf4", None)


@pytest.mark.parametrize(
    "scheme", [NF4, {"load_in_4bit": True, "llm_int8_skip_modules": ["mlp", "lm_head"]}, {"load_in_8bit": True}]
)
def test_bitsandbytes_sizes_are_those_of_a_saved_checkpoint(scheme):
    import transformers
    from safetensors.torch import load_file

    config = transformers.AutoConfig.from_pretrained(folder(None, name="plain"))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("plain")
    options = {"quantization_config": transformers.BitsAndBytesConfig.from_dict(scheme), "device_map": "cpu"}
    transformers.AutoModelForCausalLM.from_pretrained("plain", **options).save_pretrained("saved")
    saved = load_file("saved/model.safetensors")
    kept = [each for name, each in saved.items() if "quant_state" not in name and "weight_format" not in name]
    in_blocks = sum(-(-each.nbytes // 512) * 512 for each in kept)
    small = (MATRICES + 4) * 512  # each layer's offset, the rotary buffers, and a table that quantising keeps
    for weights in ("pretrained", "random"):
        row = ok("prefill", str(Path("saved").resolve()), weights=weights)
        assert 0 <= row["weights_bytes"] - in_blocks <= small, weights
    measured = ok("prefill", str(Path("saved").resolve()), predict=False)
    assert measured["stored_quantization"] == row["stored_quantization"] is not None
    assert measured["weights_bytes"] == pytest.approx(in_blocks, rel=0.01)
    in_float32 = ok("prefill", str(Path("saved").resolve()), predict=False, dtype="float32")
    assert in_float32["other_weights_bytes"] == pytest.approx(2 * measured["other_weights_bytes"], rel=0.01)


@pytest.mark.parametrize("scheme", [NF4, AWQ, {"quant_method": "gptq", "bits": 4}, FP8])
def test_a_script_loads_and_adapts_such_a_checkpoint(scheme):
    source = """
        import sys, peft, torch, transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="auto")
        loaded = torch.cuda.memory_allocated()
        model = peft.get_peft_model(peft.prepare_model_for_kbit_training(model), peft.LoraConfig())
        ids = torch.ones(1, 8, dtype=torch.long, device="cuda")
        model(ids, labels=ids).loss.backward()
        print(loaded)
    """
    model = folder(scheme)
    outcome = predicted_script(source, args=model)
    loaded = printed(outcome)
    assert bool(outcome.columns["times_discarded"]) == (scheme != NF4)
    assert loaded == pytest.approx(ok("prefill", model)["weights_bytes"], abs=MATRICES * 1024)
    assert loaded < MATRICES * MATRIX * 1.1


def test_a_script_may_ask_for_the_weights_to_be_unpacked():
    source = """
        import sys, torch, transformers

        asked = transformers.Mxfp4Config(dequantize=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=asked, device_map=0)
        print(torch.cuda.memory_allocated())
    """
    model = folder({"quant_method": "mxfp4"}, MIXTURE | {"model_type": "gpt_oss"})
    assert printed(predicted_script(source, args=model)) // (MATRIX * torch.bfloat16.itemsize) == 4 * 3 + 4


@both_ways
@pytest.mark.parametrize(
    ("scheme", "named"),
    [({"quant_method": "hqq"}, "hqq"), ({"bits": 4}, "does not name"), (compressed("marlin-24", num_bits=4), "marlin")],
)
def test_an_unknown_scheme_is_an_error(how, scheme, named):
    row = trial_of("prefill", model=folder(scheme), **how).columns
    assert row["status"] == "error" and named in row["error"] and "packed size is not known" in row["error"]


def test_a_scheme_that_is_named_elsewhere_is_not_taken_for_plain_weights():
    older = folder(None, LLAMA | {"compression_config": compressed("int-quantized", num_bits=8)}, "older")
    assert ok("prefill", older)["packed_weights_bytes"] == pytest.approx(MATRICES * MATRIX, rel=0.01)
    mlx = folder(None, LLAMA | {"quantization": {"bits": 4, "group_size": 64}}, "mlx")
    assert "quantised with mlx" in trial_of("prefill", model=mlx, predict=True).columns["error"]
    write("model/hf_quant_config.json", "{}")
    assert "hf_quant_config.json" in trial_of("prefill", model=folder(None), predict=True).columns["error"]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int32])
def test_a_schemes_own_layers_count_as_packed(dtype):
    """FP8's layers hold floats, and AWQ's and GPTQ's hold buffers."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 64))
    assert "reached only 0.0%" in too_little_packed(model, "it")
    del model[1].weight
    model[1].register_buffer("packed", torch.zeros(64, 8, dtype=dtype))
    assert too_little_packed(model, "it") is None


def test_weights_that_transformers_unpacks_are_not_measured_as_packed():
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder(None))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    row = trial_of("prefill", model=folder(FP8)).columns  # a CPU has no FP8 kernels
    assert row["status"] == "error" and "did not keep the checkpoint in fp8" in row["error"]


def test_gpt2s_transposed_layers_are_packed():
    row = ok("prefill", folder({"quant_method": "gptq", "bits": 4}, {"model_type": "gpt2", "n_layer": 1}))
    assert row["packed_weights_bytes"] == pytest.approx(12 * 768**2 * (4 + 20 / 128) / 8, rel=0.01)


def test_a_checkpoint_is_not_quantised_twice():
    row = trial_of("prefill", model=folder(AWQ), quantization="nf4", predict=True).columns
    assert row["status"] == "skipped" and "already quantised with awq" in row["error"]
