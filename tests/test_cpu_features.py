"""A CPU trial's figures do not depend on which instructions the CPU has."""

import pytest
import transformers
from study_support import TOY
from support import trial_of, write

FIGURES = ("weights_bytes", "packed_weights_bytes", "activation_bytes", "peak_allocated_bytes")
TASK = """
    from typing import Annotated

    from orchestrator.params import Model


    def on_cpu(trial, avx512_bf16: bool, model: Annotated[str, Model()], weights: str, quantization: str):
        import bitsandbytes

        from orchestrator.tasks.generate import generate

        bitsandbytes.cextension.lib.has_avx512bf16_cpu = lambda: avx512_bf16
        assert bitsandbytes.functional.has_avx512bf16() == avx512_bf16
        generate(trial, model, weights, quantization=quantization, seq_len=8, new_tokens=2)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu")
    write(folder / "faked.py", TASK)
    config = transformers.AutoConfig.from_pretrained(TOY)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "checkpoint")
    return folder


@pytest.mark.parametrize(
    ("model", "weights", "quantization"),
    [
        ("toy-llama", "random", "fp4"),
        ("checkpoint", "pretrained", "nf4"),
        ("toy-qwen3.5", "random", "nf4"),  # has layers too narrow for bitsandbytes' AVX-512 layout
    ],
)
def test_4_bit_weights_take_the_same_memory_with_avx512_bf16(folder, model, weights, quantization):
    model = str(folder / model) if weights == "pretrained" else model
    figures = []
    for has_it in (False, True):
        settings = {"model": model, "weights": weights, "quantization": quantization, "steps": 1}
        outcome = trial_of(f"{folder}/faked.py:on_cpu", avx512_bf16=has_it, **settings)
        assert outcome.status == "ok", outcome.log.decode()
        figures.append({name: outcome.columns[name] for name in FIGURES})
    assert figures[0] == figures[1]
    assert figures[0]["packed_weights_bytes"] > 0
