import pytest
import torch
import transformers
from study_support import TOY, run_task, series

from orchestrator.tasks.quantize import Scheme, to_figquant
from orchestrator.tasks.studies.figquant_lora.figquant import NF4, FigLinear, dequantize, quantize

MODES = ("lowram", "figcache", "fast")


def gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_the_starting_codebook_is_bitsandbytes_nf4():
    from bitsandbytes.functional import get_4bit_type

    assert pytest.approx(get_4bit_type("nf4", device="cpu").tolist(), abs=1e-6) == NF4


@pytest.mark.parametrize("weight", [gaussian(37, 29), gaussian(16, 128) ** 3, gaussian(4, 64).abs()])
def test_it_agrees_with_k_means_done_the_slow_way(weight):
    flat = torch.cat([weight.flatten(), torch.zeros(-weight.numel() % 128)]).view(-1, 128)
    scales = flat.abs().amax(1, keepdim=True)
    values, codebook = (flat / scales).flatten(), torch.tensor(NF4)
    for _ in range(8):
        nearest = (values[:, None] - codebook).abs().argmin(1)
        for index in nearest.unique():
            codebook[index] = values[nearest == index].mean()
    codebook[codebook.abs().argmin()] = 0
    expected = codebook[(values[:, None] - codebook).abs().argmin(1)].view(-1, 128) * scales

    packed = quantize(weight)
    torch.testing.assert_close(packed.codebook, codebook)
    torch.testing.assert_close(dequantize(packed, weight.shape), expected.flatten()[: weight.numel()].view_as(weight))


def test_a_matrix_of_zeros_stays_zero():
    assert not dequantize(quantize(torch.zeros(3, 5)), (3, 5)).any()


def test_refinement_gains_the_computed_share_on_gaussian_weights():
    weight = gaussian(1024, 1024)
    refined, fixed = ((dequantize(quantize(weight, n), weight.shape) - weight).square().mean() for n in (8, 0))
    assert 1 - refined / fixed == pytest.approx(0.069, abs=0.003)


@pytest.mark.hub
def test_the_published_errors_on_gpt2_are_reproduced():
    outcome = run_task("figquant-error", model="openai-community/gpt2")
    assert outcome.metrics["figquant_mse"] == pytest.approx(1.768e-4, rel=0.001)
    assert outcome.metrics["nf4_mse"] == pytest.approx(1.866e-4, rel=0.001)
    assert outcome.metrics["mse_reduction"] == pytest.approx(0.053, abs=0.0005)
    refined, fixed = series(outcome, "figquant_mse"), series(outcome, "nf4_mse")
    assert sum(refined[index] < fixed[index] for index in refined) == 50


def test_random_weights_have_a_size_but_no_error():
    metrics = run_task("figquant-error", model=TOY, weights="random").metrics
    assert metrics.pop("bytes_per_weight") == pytest.approx(0.531, abs=0.002)
    assert set(metrics.values()) == {None}


@pytest.mark.parametrize(("mode", "size"), [("lowram", 0.531), ("figcache", 1.531), ("fast", 4.531)])
def test_bytes_a_weight(mode, size):
    layer = FigLinear(gaussian(512, 1024), None, mode)
    held = sum(tensor.untyped_storage().nbytes() for tensor in (*layer.parameters(), *layer.buffers()))
    assert round(held / (512 * 1024), 3) == size


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("dtype", "mixed"), [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)])
def test_every_mode_gives_exactly_a_plain_layers_output_and_gradients(mode, dtype, mixed):
    weight, bias = gaussian(24, 50).to(dtype), gaussian(24, seed=1).to(dtype)
    plain = torch.nn.Linear(50, 24, dtype=dtype)
    plain.load_state_dict({"weight": dequantize(quantize(weight), weight.shape), "bias": bias})
    results = []
    for layer in (plain, FigLinear(weight, bias, mode)):
        x = gaussian(2, 7, 50, seed=2).to(dtype).requires_grad_()
        layer.bias.requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            y = layer(x)
        y.square().sum().backward()
        results.append((y, x.grad, layer.bias.grad))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("mode", "kept"), [("lowram", 0), ("figcache", 64 * 128), ("fast", 64 * 128)])
def test_only_lowram_keeps_no_matrix_for_the_backward_pass(mode, kept):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.numel()), lambda _: None):
        FigLinear(gaussian(64, 128), None, mode)(gaussian(3, 128).requires_grad_())
    assert sum(saved) == kept


def test_lora_gradients_are_the_same_in_every_mode():
    from orchestrator.tasks.lora import add_adapters

    gradients = []
    for mode in MODES:
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(TOY))
        model = add_adapters(to_figquant(model, Scheme("figquant", mode), torch.device("cpu")), 4, 8, None, False)
        ids = torch.arange(12)[None]
        model(input_ids=ids, labels=ids).loss.backward()
        gradients.append({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
    assert ["lora_" in name for name in gradients[0]] == [True] * 2 * 4 * 2  # layers, projections, A and B
    assert sum(bool(gradient.any()) for name, gradient in gradients[0].items() if "lora_B" in name) == 2 * 4
    for other in gradients[1:]:
        torch.testing.assert_close(other, gradients[0], rtol=0, atol=0)


def test_gpt2s_transposed_layers_keep_their_meaning():
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=99, initializer_range=0.1)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.arange(20)[None]
    before = model(ids).logits
    after = to_figquant(model, Scheme("figquant"), torch.device("cpu"))(ids).logits
    assert sum(isinstance(module, FigLinear) for module in model.modules()) == 4
    assert 0.95 < torch.cosine_similarity(before.flatten(), after.flatten(), dim=0) < 1


@pytest.mark.parametrize(("scope", "weights", "layers"), [("all-linear", 393_216, 14), ("attention", 98_304, 8)])
def test_train_breaks_down_the_weights_of_each_scope(scope, weights, layers):
    settings = {"quantization": "figquant", "figquant_scope": scope, "method": "lora", "seq_len": 8}
    columns = run_task("train", model=TOY, dtype="float32", **settings).columns
    assert columns["packed_weights_bytes"] == weights // 2 + weights // 128 * 4 + layers * 16 * 4
    assert columns["total_parameters"] - columns["trainable_parameters"] == 656_000
    assert columns["other_weights_bytes"] == pytest.approx(4 * (656_000 - weights), rel=0.001)


def test_a_checkpoint_and_random_weights_take_the_same_memory(tmp_path):
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(TOY)).save_pretrained(
        tmp_path
    )
    sizes = [
        run_task("prefill", model=str(tmp_path), weights=weights, quantization="figquant", seq_len=8).columns
        for weights in ("pretrained", "random")
    ]
    for name in ("weights_bytes", "packed_weights_bytes", "peak_allocated_bytes"):
        assert sizes[0][name] == sizes[1][name] > 0


def test_the_layer_runs_on_the_meta_device():
    layer = FigLinear(torch.empty(64, 100, device="meta"), None)
    assert layer(torch.empty(3, 100, device="meta")).shape == (3, 64)


def test_a_multimodal_model_takes_figquant():
    settings = {"model": "toy-qwen3.5", "images": None, "image_size": 32, "seq_len": 8}
    packed, plain = (run_task("prefill", quantization=q, **settings).columns for q in ("figquant", "none"))
    assert packed["vision_parameters"] == plain["vision_parameters"] > 0
    assert packed["weights_bytes"] < 0.65 * plain["weights_bytes"]
