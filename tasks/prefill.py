from typing import Any, Literal

import torch

from orchestrator import Trial

from .caches import stored_bytes
from .chunked_prefill import check_chunks, in_chunks
from .classes import WRITERS
from .images import arguments_of
from .inputs import Sizes, has_decoder, make_prompt, settle_length
from .labels import name_special_tokens
from .models import load_model
from .options import (
    DEFAULT_TOKENS,
    Attention,
    AudioSeconds,
    BatchSize,
    Dtype,
    FigquantMode,
    FigquantScope,
    Head,
    Images,
    ImageSize,
    InferenceParallel,
    ModelName,
    Overrides,
    PrefillChunk,
    Quantization,
    Tokens,
    Weights,
)
from .parallel import Split, as_root, without_gradients
from .quantize import Scheme


def prefill(
    trial: Trial,
    model: ModelName,
    weights: Weights = None,
    dtype: Dtype = "bfloat16",
    quantization: Quantization = "none",
    attention: Attention = "sdpa",
    batch_size: BatchSize = 1,
    seq_len: Tokens = DEFAULT_TOKENS,
    logits: Literal["last", "all"] = "last",
    images: Images = 0,
    image_size: ImageSize = None,
    compile: bool = False,
    config: Overrides = None,
    trust_remote_code: bool = False,
    figquant_mode: FigquantMode = "lowram",
    figquant_scope: FigquantScope = "all-linear",
    head: Head = "auto",
    audio_seconds: AudioSeconds = None,
    prefill_chunk: PrefillChunk = None,
    parallel: InferenceParallel = None,
) -> dict[str, float | None]:
    """A forward pass in inference mode that fills the KV cache.

    An encoder or a vision model has no cache. An encoder-decoder reads the prompt or the clip, and decodes one token.
    """
    scheme = Scheme(quantization, figquant_mode, figquant_scope)
    split = Split.of(trial, parallel)
    net, family = load_model(
        trial, model, weights, dtype, scheme, attention, config, trust_remote_code, images, head, split
    )
    net.eval()
    name_special_tokens(net, family)
    sizes = Sizes(batch_size, settle_length(trial, net, family, seq_len), images, image_size, audio_seconds)
    prompt = make_prompt(trial, net, family, sizes)
    inputs: dict[str, Any] = dict(prompt.inputs)
    check_chunks(trial, net, family, inputs, prefill_chunk)
    forward = net
    if family in WRITERS:
        inputs["use_cache"] = True
    if has_decoder(net) and prompt.text is not None and family not in ("classifier", "span"):
        inputs["decoder_input_ids"] = prompt.text[:, : seq_len if logits == "all" else 1]
    elif "logits_to_keep" in arguments_of(net):
        inputs["logits_to_keep"] = 0 if logits == "all" else 1
    elif family == "encoder" and logits == "last":
        forward = as_root(net, net.base_model)  # the hidden states, without the masked-word head
    elif family in WRITERS and logits == "last":
        trial.warn("this model always computes the logits of every position")
    if compile:
        forward = torch.compile(forward)

    metrics: dict[str, float | None] = {}

    def step() -> None:
        with without_gradients(split):
            output = in_chunks(forward, inputs, prefill_chunk) if prefill_chunk else forward(**inputs)
            if not metrics:
                metrics["kv_stored_bytes"] = stored_bytes(output)
            del output

    timing = trial.measure(step, stage="prefill", compiled=compile)
    name, count = prompt.speed(net, sizes, writes=False)
    return {name: timing.rate(count * (split.replicas if split else 1))} | metrics
