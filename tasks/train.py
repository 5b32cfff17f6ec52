from contextlib import nullcontext
from typing import Annotated, Any, Literal

import torch
from annotated_types import Ge, Gt, Lt

from orchestrator import Trial
from orchestrator.params import Batch, Free, GivesUp, Size, When

from .chunked_loss import chunked_loss, why_not_chunked
from .classes import WRITERS, Family
from .configs import setting
from .images import arguments_of
from .inputs import Sizes, has_decoder, make_prompt, settle_length
from .labels import labels_for, loss_of, name_special_tokens
from .lora import add_adapters, has_adapters
from .models import load_model, stored_scheme
from .optimizers import FOR_SHARDS, Optimizer, make_optimizer
from .options import (
    DEFAULT_TOKENS,
    Attention,
    AudioSeconds,
    Count,
    Dtype,
    FigquantMode,
    FigquantScope,
    Head,
    Images,
    ImageSize,
    ModelName,
    Overrides,
    Quantization,
    Tokens,
    TrainingParallel,
    Weights,
)
from .parallel import Split
from .quantize import Scheme
from .shards import offloaded_bytes

_WITH_ADAPTERS = When(method=("lora", "qlora"))
_FROZEN = GivesUp(dict.fromkeys(("lora", "qlora"), "training every weight"))
_OTHER_UPDATES = GivesUp(
    dict.fromkeys(("adamw-8bit", "paged-adamw-8bit"), "exact optimizer state")
    | dict.fromkeys(("adafactor", "sgd"), "AdamW")
)


def train(
    trial: Trial,
    model: ModelName,
    weights: Weights = None,
    dtype: Dtype = "bfloat16",
    quantization: Quantization = "none",
    attention: Attention = "sdpa",
    batch_size: Annotated[Count, Batch(accumulation="accumulation", update="optimizer")] = 1,
    seq_len: Tokens = DEFAULT_TOKENS,
    method: Annotated[Literal["full", "lora", "qlora"], _FROZEN] = "full",
    checkpointing: Annotated[bool, Free(True, False)] = False,
    optimizer: Annotated[Optimizer, Free("adamw-fused", "adamw"), _OTHER_UPDATES] = "adamw",
    autocast: Literal["none", "bfloat16", "float16"] = "none",
    accumulation: Annotated[int, Ge(1)] = 1,
    lora_rank: Annotated[int, Ge(1), Size(), _WITH_ADAPTERS] = 16,
    lora_alpha: Annotated[float, Gt(0), _WITH_ADAPTERS] = 32,
    lora_targets: Annotated[list[str] | None, _WITH_ADAPTERS] = None,
    images: Images = 0,
    image_size: ImageSize = None,
    compile: bool = False,
    config: Overrides = None,
    trust_remote_code: bool = False,
    figquant_mode: FigquantMode = "lowram",
    figquant_scope: FigquantScope = "all-linear",
    head: Head = "auto",
    audio_seconds: AudioSeconds = None,
    loss: Annotated[Literal["full", "chunked"], Free("chunked", "full")] = "full",
    lora_dropout: Annotated[float, Ge(0), Lt(1), _WITH_ADAPTERS] = 0,
    parallel: TrainingParallel = None,
    offload: Annotated[bool, GivesUp({True: "host memory"})] = False,
) -> dict[str, float | None]:
    """One optimizer step: forward with labels and no cache, backward, update, gradients set to none.

    `lora` adds adapters to the weights as they are. `qlora` first prepares quantised weights as peft does, which
    turns the unquantised ones into float32. `autocast` is mixed precision, and `accumulation` batches make one step.
    `loss=chunked` never holds all the logits at once. `parallel` spreads the model over `world_size` GPUs, each
    with its own `batch_size`, and `offload` keeps FSDP's shards on the host.
    """
    packed_as = stored_scheme(model, config, trust_remote_code) if quantization == "none" else quantization
    if method == "full" and packed_as != "none":
        trial.skip(f"{packed_as} weights cannot be trained; use method=lora or method=qlora")
    if method == "qlora" and packed_as == "none":
        trial.skip("qlora needs quantised weights; set quantization=nf4")
    if method == "full" and autocast == dtype == "float16":
        trial.skip("float16 gradients cannot be unscaled; mixed precision keeps its weights in dtype=float32")
    if parallel == "tp":
        trial.skip("tp is for prefill and generate; train with parallel=fsdp")
    if method != "full":
        import peft  # noqa: F401  # it makes tensors as it is imported, which must not land on the model's device
    is_fsdp = offload or parallel in ("fsdp", "fsdp-no-reshard")
    mixed = None if autocast == "none" else getattr(torch, autocast)

    def prepare(net: Any, family: Family) -> Any:
        if checkpointing:
            # Not reentrant, which is transformers' default. The method was renamed within the supported versions.
            getattr(net, "activation_checkpointing_enable", net.gradient_checkpointing_enable)()
        if method == "full":
            return net.requires_grad_() if has_adapters(net) else net
        if has_adapters(net):
            trial.warn("the stored adapter was trained, with its own rank, targets and dropout")
        upcast = method == "qlora" and not is_fsdp  # TRL too leaves a sharded model in its dtype
        return add_adapters(net, lora_rank, lora_alpha, lora_targets, upcast, family, lora_dropout)

    split = Split.of(trial, parallel, offload=offload, mixed=mixed, prepare=prepare)
    if is_fsdp and optimizer not in FOR_SHARDS:
        trial.skip(f"{optimizer} cannot update FSDP's shards; use adamw-fused, or parallel=ddp")
    scheme = Scheme(quantization, figquant_mode, figquant_scope)
    net, family = load_model(
        trial, model, weights, dtype, scheme, attention, config, trust_remote_code, images, head, split
    )
    if loss == "chunked" and (family not in WRITERS or has_decoder(net)):
        trial.skip(f"loss=chunked is for a decoder's next-token loss, which {type(net).__name__} does not have")
    name_special_tokens(net, family)
    sizes = Sizes(batch_size, settle_length(trial, net, family, seq_len), images, image_size, audio_seconds)
    prompt = make_prompt(trial, net, family, sizes)
    inputs: dict[str, Any] = prompt.inputs | labels_for(trial, net, family, prompt, sizes)
    if family in WRITERS or "use_cache" in arguments_of(net):
        inputs["use_cache"] = False
    name, count = prompt.speed(net, sizes, writes=True)

    if any(setting(net.config, name) for name in ("layerdrop", "encoder_layerdrop", "decoder_layerdrop")):
        trial.warn("the config's layerdrop skips layers at random, so a later step may need more; set it to 0")
    outermost = split.outermost if split else prepare(net, family)
    if loss == "chunked" and (problem := why_not_chunked(net)):
        trial.skip(problem)
    outermost.train()
    updater = make_optimizer(trial, optimizer, [p for p in net.parameters() if p.requires_grad])
    trial.track(outermost, updater)
    forward = torch.compile(outermost) if compile else outermost
    kind = "cpu" if trial.device.type == "cpu" else "cuda"
    # A scale of 1 allocates the same as any other. A larger one may overflow and skip the update, and then the
    # optimizer's state would never be allocated.
    scaler = torch.amp.GradScaler(kind, init_scale=1.0, enabled=autocast == "float16")

    def add_gradients() -> None:
        with trial.stage("forward"), torch.autocast(kind, mixed, enabled=mixed is not None and not is_fsdp):
            value = chunked_loss(net, forward, inputs) if loss == "chunked" else loss_of(forward(**inputs), family)
        with trial.stage("backward"):
            scaler.scale(value / accumulation if accumulation > 1 else value).backward()
            del value

    def step() -> None:
        with split.unsynchronised() if split else nullcontext():
            trial._repeat(add_gradients, accumulation - 1)
        add_gradients()
        with trial.stage("optimizer"):
            scaler.step(updater)
            scaler.update()
            updater.zero_grad()

    timing = trial.measure(step, compiled=compile)
    if optimizer != "sgd" and not updater.state:
        raise RuntimeError("every update was skipped for overflowing gradients, so the optimizer's state is missing")
    metrics = {name: timing.rate(count * accumulation * trial.world_size)}
    return metrics | ({"offloaded_bytes": offloaded_bytes(net, updater)} if offload else {})
