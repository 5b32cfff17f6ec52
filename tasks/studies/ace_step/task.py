import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from annotated_types import Ge, Gt

from orchestrator import Trial
from orchestrator.params import Size, When

from ...caches import stored_bytes
from ...options import Count, Dtype
from .parts import build_part, class_of

PartName = Literal[
    "context", "dit", "condition-encoder", "audio-tokenizer", "audio-detokenizer", "vae", "text-encoder",
    "lm-0.6b", "lm-1.7b", "lm-4b",
]  # fmt: skip

_READ_TOKENS = When(part=("dit", "condition-encoder", "text-encoder", "lm-0.6b", "lm-1.7b", "lm-4b"))
_READ_AUDIO = When(part=("dit", "audio-tokenizer", "audio-detokenizer"))
_FRAMES_PER_S = 25
_CAPTION_TOKENS = 256
_TIMBRE_FRAMES = 750
_GUIDANCE_SCALE = 7.0

Noise = Callable[..., torch.Tensor]


def ace_step_part(
    trial: Trial,
    part: PartName,
    checkpoint: Path | None = None,
    sizes: Annotated[Literal["published", "toy"], When(checkpoint=None)] = "published",
    dtype: Dtype = "bfloat16",
    batch_size: Count = 1,
    duration_s: Annotated[float, Gt(0), Size(), _READ_AUDIO] = 60,
    seq_len: Annotated[int, Ge(1), Size(), _READ_TOKENS] = 512,
    guidance: Annotated[bool, When(part="dit")] = False,
    denoising_steps: Annotated[int, Ge(1), When(part="dit")] = 8,
    chunk_frames: Annotated[int, Ge(1), Size(), When(part="vae")] = 512,
) -> dict[str, Any]:
    """Run one part of the music model ACE-Step 1.5 on random inputs.

    A step of `dit` is the whole denoising loop, and of the others one pass. `context` loads nothing, and shows what
    CUDA itself takes. `seq_len` counts the DiT's condition tokens, the condition encoder's lyric tokens, or the prompt
    of the text encoder or an LM. `checkpoint` is a diffusers pipeline's folder, with the LMs' folders inside it;
    without one the weights are random.
    """
    precision = getattr(torch, dtype)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(batch_size, *shape, dtype=precision, device=trial.device)

    if part == "context":
        square = noise(64, 64)
        trial.measure(lambda: square @ square)  # the first product loads cuBLAS
        return {}
    class_of(part)  # imported here, so that `load` times the loading alone
    with trial.stage("load"):
        net = build_part(part, checkpoint, sizes == "toy", precision, trial.device)
        trial.track(net)

    frames = math.ceil(_FRAMES_PER_S * duration_s)
    if part == "dit":
        run = _denoiser(net, noise, frames, seq_len, guidance, denoising_steps)
    else:
        run = _one_pass(part, net, noise, batch_size, chunk_frames if part == "vae" else frames, seq_len)
    metrics: dict[str, Any] = {}

    def step() -> None:
        with torch.inference_mode():
            output = run()
        if not metrics:
            metrics["kv_stored_bytes"] = stored_bytes(output)

    trial.measure(step)
    return metrics | {"weights": "random" if checkpoint is None else "pretrained"}


def _denoiser(dit: Any, noise: Noise, frames: int, tokens: int, guidance: bool, steps: int) -> Callable[[], Any]:
    """Euler steps from noise to latents. Guidance doubles the batch, with each item's condition blanked."""
    copies, channels = 1 + guidance, dit.config.audio_acoustic_hidden_dim
    condition = noise(tokens, dit.condition_embedder.in_features).repeat(copies, 1, 1)
    condition[len(condition) // copies :] = 0
    context = noise(frames, dit.config.in_channels - channels).repeat(copies, 1, 1)
    times = [3 * u / (1 + 2 * u) for u in (1 - index / steps for index in range(steps + 1))]

    def run() -> torch.Tensor:
        latents = noise(frames, channels)
        for index in range(steps):
            now = latents.new_full((len(context),), times[index])
            velocity = dit(latents.repeat(copies, 1, 1), now, now, condition, context).sample
            if guidance:
                conditioned, free = velocity.chunk(2)
                velocity = free + _GUIDANCE_SCALE * (conditioned - free)
            latents = latents + (times[index + 1] - times[index]) * velocity
        return latents

    return run


def _one_pass(part: str, net: Any, noise: Noise, batch_size: int, frames: int, tokens: int) -> Callable[[], Any]:
    config = net.config
    if part == "vae":
        latents = noise(config.decoder_input_channels, frames)
        return lambda: net.decode(latents)
    if part == "audio-tokenizer":
        latents = noise(frames, config.audio_acoustic_hidden_dim)
        return lambda: net.tokenize(latents)
    if part == "audio-detokenizer":
        codes = noise(math.ceil(frames / config.pool_window_size), config.hidden_size)
        return lambda: net(codes)
    if part == "condition-encoder":
        caption, lyrics = noise(_CAPTION_TOKENS, config.text_hidden_dim), noise(tokens, config.text_hidden_dim)
        masks = [torch.ones(states.shape[:2], dtype=torch.bool, device=net.device) for states in (caption, lyrics)]
        timbre, order = noise(_TIMBRE_FRAMES, config.timbre_hidden_dim), torch.arange(batch_size, device=net.device)
        return lambda: net(caption, masks[0], lyrics, masks[1], timbre, order)
    ids = torch.randint(config.vocab_size, (batch_size, tokens), device=net.device)
    options = {"use_cache": False} if part == "text-encoder" else {"use_cache": True, "logits_to_keep": 1}
    return lambda: net(input_ids=ids, **options)
