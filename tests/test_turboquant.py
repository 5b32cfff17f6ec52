import pytest
import torch
import torch.nn.functional as F
import transformers
from study_support import SMOL, TOY, run_task, series

from orchestrator.tasks.caches import cache_argument
from orchestrator.tasks.studies.turboquant import cache as caches
from orchestrator.tasks.studies.turboquant.codec import Codec, centroids, shared_codec


def unit_vectors(count, size=128, seed=1):
    return F.normalize(torch.randn(count, size, generator=torch.Generator().manual_seed(seed)), dim=-1)


def round_trip(codec, vectors):
    return codec.decode(codec.encode(vectors))


@pytest.mark.parametrize(("bits", "levels"), [(1, [0.7979]), (2, [0.4528, 1.510]), (3, [0.2451, 0.7560, 1.344, 2.152])])
def test_the_codebooks_are_max_s(bits, levels):
    assert list(centroids(bits)) == pytest.approx([-level for level in reversed(levels)] + levels, abs=5e-4)


@pytest.mark.parametrize(("bits", "error"), [(1, 0.3634), (2, 0.1175), (3, 0.0345), (4, 0.0095)])
def test_the_squared_error_is_the_papers(bits, error):
    # These are limits for large heads, so a large one is held tightly. Axis vectors are the worst case unrotated.
    for vectors, tolerance in ((unit_vectors(500, 512), 0.015), (unit_vectors(2000), 0.03), (torch.eye(128), 0.06)):
        decoded = round_trip(Codec(vectors.shape[1], bits, unbiased=False), vectors)
        assert (decoded - vectors).square().sum(-1).mean() == pytest.approx(error, rel=tolerance)


@pytest.mark.parametrize(("bits", "error"), [(1, 1.57), (2, 0.56), (3, 0.18), (4, 0.052)])
def test_the_inner_product_error_is_the_papers(bits, error):
    keys, queries = unit_vectors(1000), unit_vectors(200, seed=2)
    gaps = (round_trip(Codec(128, bits, unbiased=True), keys) - keys) @ queries.T
    assert 128 * gaps.square().mean() == pytest.approx(error, rel=0.06)


@pytest.mark.parametrize("bits", [1, 2, 3])
def test_inner_products_are_unbiased_only_with_the_residual(bits):
    keys = 3 * unit_vectors(100, 32)
    queries = keys / 3 + unit_vectors(100, 32, seed=2)

    def share(unbiased):
        decoded = torch.stack([round_trip(Codec(32, bits, unbiased, seed=seed), keys) for seed in range(100)]).mean(0)
        return (decoded * queries).sum() / (keys * queries).sum()

    assert share(True) == pytest.approx(1, abs=0.01)
    assert share(False) < 0.98


def test_three_bits_at_head_size_128_compress_by_5_02():
    vectors = unit_vectors(10).half()
    keys, values = (Codec(128, 3, unbiased).encode(vectors) for unbiased in (True, False))
    assert keys.dtype == values.dtype == torch.uint8
    assert round(2 * vectors.nbytes / (keys.untyped_storage().nbytes() + values.untyped_storage().nbytes()), 2) == 5.02


@pytest.mark.parametrize("unbiased", [False, True])
def test_zero_and_huge_vectors_stay_finite(unbiased):
    decoded = round_trip(Codec(16, 3, unbiased), torch.tensor([[0.0] * 16, [6e4] * 16]))
    assert not decoded[0].any()
    assert decoded.isfinite().all()


def test_an_odd_head_size_is_refused():
    with pytest.raises(ValueError, match="divisible by 8"):
        Codec(20, 3, unbiased=False)


def test_attention_reads_the_past_decoded_and_the_present_exact(monkeypatch):
    monkeypatch.setattr(caches, "_SLICE", 2 * 2 * 32 * 3)  # three tokens at a time
    cache = caches.turboquant_cache(transformers.AutoConfig.from_pretrained(TOY), 3)
    keys, values = unit_vectors(2 * 2 * 2 * 11, 32).view(2, 2, 2, 11, 32)
    cache.update(keys[:, :, :10], values[:, :, :10], 0)
    seen = cache.update(keys[:, :, 10:], values[:, :, 10:], 0)
    for got, given, unbiased in zip(seen, (keys, values), (True, False), strict=True):
        torch.testing.assert_close(
            got[:, :, :10], round_trip(shared_codec(32, 3, unbiased, got.device), given[:, :, :10])
        )
        assert torch.equal(got[:, :, 10:], given[:, :, 10:])
    assert cache.get_seq_length() == 11


def test_beam_search_works_over_sliding_and_full_layers():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Gemma3TextConfig(
        **sizes, head_dim=16, vocab_size=64, num_hidden_layers=2, sliding_window=4,
        layer_types=["sliding_attention", "full_attention"],
    )  # fmt: skip
    model = transformers.Gemma3ForCausalLM(config).eval()
    argument = cache_argument(model, 4)
    model.generate(torch.arange(3, 12)[None], num_beams=2, min_new_tokens=4, max_new_tokens=4, **argument)
    (cache,) = argument.values()
    assert [layer.keys.shape for layer in cache.layers] == [(2, 1, 3, 8 + 4), (2, 1, 12, 8 + 4)]


def test_generate_really_holds_a_fifth_of_the_bytes():
    settings = {"model": TOY, "config": {"head_dim": 128}, "seq_len": 256, "new_tokens": 3}
    plain, packed = (run_task("generate", kv_cache=kind, **settings) for kind in ("plain", "turboquant"))
    assert plain.metrics["kv_stored_bytes"] == 2 * 2 * 2 * 128 * 2 * 258
    ratio = plain.metrics["kv_stored_bytes"] / packed.metrics["kv_stored_bytes"]
    assert (round(ratio, 2), packed.metrics["compression_ratio"], packed.metrics["head_size"]) == (5.02, ratio, 128)
    saved = plain.stages["prefill"]["allocated_bytes"] - packed.stages["prefill"]["allocated_bytes"]
    matrices = 2 * 2 * 128 * 128 * 4  # the two codecs', which do not grow
    assert saved + matrices >= 0.99 * (512 - 102) * 2 * 2 * 256


def test_only_the_full_attention_layers_of_a_hybrid_are_packed():
    settings = {"model": "toy-qwen3.5", "seq_len": 8, "new_tokens": 3, "kv_bits": 2}
    assert run_task("generate", kv_cache="turboquant", **settings).metrics["kv_stored_bytes"] == 10 * (20 + 18)


def test_a_model_without_attention_is_skipped(tmp_path):
    transformers.MambaConfig(hidden_size=16, num_hidden_layers=1, vocab_size=32).save_pretrained(tmp_path)
    outcome = run_task("generate", "skipped", model=str(tmp_path), attention="auto", kv_cache="turboquant")
    assert "no keys and values" in outcome.columns["error"]


def test_random_weights_have_a_ratio_but_no_cosine():
    outcome = run_task("turboquant-error", model=TOY, weights="random", corpus="python-docs", samples=2, seq_len=16)
    assert outcome.metrics["compression_ratio"] == 128 / (16 + 14)
    assert outcome.metrics["output_cosine"] is None
    assert not outcome.series


@pytest.mark.hub
def test_every_layer_of_a_real_model_is_compared():
    settings = {"dtype": "float32", "corpus": "python-docs", "samples": 1, "seq_len": 48}
    coarse, fine = (run_task("turboquant-error", model=SMOL, kv_bits=bits, **settings) for bits in (3, 4))
    layers = series(coarse, "output_cosine")
    assert list(layers) == list(range(30))
    assert coarse.metrics["worst_output_cosine"] == min(layers.values())
    assert coarse.metrics["value_cosine"] == pytest.approx(0.983, abs=0.002)
    assert 0.7 < coarse.metrics["output_cosine"] < fine.metrics["output_cosine"] < 1
