from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any, Literal

import torch
from annotated_types import Ge

from orchestrator import Trial
from orchestrator.params import Context, GivesUp, Size, When

from .caches import cache_argument, compression, stored_bytes
from .chunked_prefill import check_chunks
from .classes import WRITERS
from .inputs import Sizes, check_length, has_decoder, make_prompt, medium_of, settle_length
from .models import load_model
from .options import (
    DEFAULT_TOKENS,
    Attention,
    AudioSeconds,
    BatchSize,
    Count,
    Dtype,
    FigquantMode,
    FigquantScope,
    Head,
    Images,
    ImageSize,
    InferenceParallel,
    KvBits,
    ModelName,
    Overrides,
    PrefillChunk,
    Quantization,
    Weights,
)
from .parallel import Split, as_root, without_gradients
from .quantize import Scheme

# Predicting that cache traces every token, which takes minutes.
_INEXACT = GivesUp({"turboquant": "an exact KV cache"}, unasked=False)


def generate(
    trial: Trial,
    model: ModelName,
    weights: Weights = None,
    dtype: Dtype = "bfloat16",
    quantization: Quantization = "none",
    attention: Attention = "sdpa",
    batch_size: BatchSize = 1,
    seq_len: Annotated[int, Ge(1), Size(), Context("model", less="new_tokens")] = DEFAULT_TOKENS,
    new_tokens: Count = 32,
    images: Images = 0,
    image_size: ImageSize = None,
    compile: bool = False,
    config: Overrides = None,
    trust_remote_code: bool = False,
    figquant_mode: FigquantMode = "lowram",
    figquant_scope: FigquantScope = "all-linear",
    kv_cache: Annotated[Literal["plain", "turboquant"], _INEXACT] = "plain",
    kv_bits: Annotated[KvBits, When(kv_cache="turboquant")] = 3,
    head: Head = "auto",
    audio_seconds: AudioSeconds = None,
    prefill_chunk: PrefillChunk = None,
    parallel: InferenceParallel = None,
) -> dict[str, float | None]:
    """Greedy decoding of exactly `new_tokens` after a prompt of `seq_len`.

    The stage `prefill` ends with the first new token, and `decode` makes the rest. `kv_cache=turboquant` keeps
    keys and values packed at `kv_bits` a coordinate.
    """
    scheme = Scheme(quantization, figquant_mode, figquant_scope)
    split = Split.of(trial, parallel)
    net, family = load_model(
        trial, model, weights, dtype, scheme, attention, config, trust_remote_code, images, head, split
    )
    if family not in WRITERS or not hasattr(net, "generate"):
        trial.skip(f"{type(net).__name__} does not generate text")
    if kv_cache == "turboquant":
        try:
            cache_argument(net, kv_bits)
        except NotImplementedError as reason:
            trial.skip(str(reason))
    net.eval()
    # The last new token is never fed back. An encoder-decoder numbers its input and output positions separately.
    if has_decoder(net):
        check_length(trial, net, max(seq_len, new_tokens) if medium_of(net) == "text" else new_tokens)
    else:
        seq_len = settle_length(trial, net, family, seq_len, more=new_tokens - 1)
    inputs = make_prompt(trial, net, family, Sizes(batch_size, seq_len, images, image_size, audio_seconds)).inputs
    check_chunks(trial, net, family, inputs, prefill_chunk)
    decode = as_root(net, _decoding_loop(net))
    if compile:
        net.forward = torch.compile(net.forward)

    metrics: dict[str, float | None] = {}

    def step() -> None:
        with ExitStack() as stage, without_gradients(split):
            lengths: list[int] = []  # not a count of calls, because a prediction leaps over most tokens

            def on_token(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
                lengths.append(ids.shape[1])
                if len(lengths) == 1 and new_tokens > 1:
                    stage.close()
                    stage.enter_context(trial.stage("decode"))
                return scores

            stage.enter_context(trial.stage("prefill"))
            output = decode(
                **inputs,
                **({"attention_mask": torch.ones_like(inputs["input_ids"])} if "input_ids" in inputs else {}),
                do_sample=False,
                num_beams=1,
                max_new_tokens=new_tokens,
                min_new_tokens=new_tokens,
                pad_token_id=0,
                use_cache=True,
                disable_compile=True,  # otherwise a model with a static cache compiles itself
                synced_gpus=False,  # every rank makes the same number of tokens
                logits_processor=[on_token],
                return_dict_in_generate=True,
                **({"prefill_chunk_size": prefill_chunk} if prefill_chunk else {}),
                **_decoder_start(net),
                **(cache_argument(net, kv_bits) if kv_cache == "turboquant" else {}),
            )
            if not metrics:
                metrics["kv_stored_bytes"] = stored_bytes(output)
                metrics.update(compression(output) if kv_cache == "turboquant" else {})
            del output
            if (made := lengths[-1] - lengths[0] + 1 if lengths else 0) != new_tokens:
                raise RuntimeError(f"new_tokens={new_tokens} was asked for, but the model made {made}")

    timing = trial.measure(step, compiled=compile)
    prompts = batch_size * (split.replicas if split else 1)
    return {
        "tokens_per_s": timing.rate(prompts * new_tokens),
        "first_token_s": timing.stages.get("prefill"),
        "decode_tokens_per_s": timing.rate(prompts * (new_tokens - 1), "decode"),
    } | metrics


def _decoding_loop(net: Any) -> Callable[..., Any]:
    """Whisper's own `generate` cuts a recording into windows, and runs the common loop on each. This is one window."""
    from transformers import GenerationMixin

    return partial(GenerationMixin.generate, net) if has_decoder(net) and medium_of(net) == "audio" else net.generate


def _decoder_start(net: Any) -> dict[str, int]:
    """Some encoder-decoder configs set no start token. Which one is used does not affect memory or speed."""
    unnamed = net.config.is_encoder_decoder and net.generation_config.decoder_start_token_id is None
    return {"decoder_start_token_id": 0} if unnamed else {}
