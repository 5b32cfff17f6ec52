"""Builds a transformers model on the trial's device, and checks that the requested settings applied."""

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch

from orchestrator import Trial

from . import classes, lora, quantize, shards, stored_schemes
from .classes import Family
from .configs import needs_trust, read_config
from .parallel import Split
from .placeholders import name_placeholders
from .quantize import Scheme
from .staging import staged_copies


def load_model(
    trial: Trial,
    model: str,
    weights: str | None = None,
    dtype: str = "bfloat16",
    scheme: Scheme = quantize.NONE,
    attention: str = "sdpa",
    config: dict[str, Any] | None = None,
    trust_remote_code: bool = False,
    images: int | None = 0,
    head: str = "auto",
    split: Split | None = None,
) -> tuple[Any, Family]:
    """The model in the folder `model`, built inside the stage `load`. An adapter's folder gives its base with it on.

    With a `split`, the model is spread over the ranks there too.
    """
    import transformers

    transformers.logging.disable_progress_bar()
    with trial.stage("load"):
        adapter = lora.stored_adapter(model)
        model = adapter.base if adapter else model
        settings = read_config(model, config or {}, trust_remote_code)
        name_placeholders(settings)
        if stored := stored_schemes.settings_in(settings):
            if scheme.name not in ("none", name := stored_schemes.name_of(stored)):
                trial.skip(f"the checkpoint is already quantised with {name}; leave quantization at none")
            scheme = Scheme(name)
        else:
            stored_schemes.refuse_other_files(model)
        try:
            choice = classes.choose(settings, head, images != 0, adapter.task if adapter else None)
        except classes.NoSuchHead as reason:
            trial.skip(str(reason))
        auto = choice.resolve(settings)
        options: dict[str, Any] = {
            "dtype": getattr(torch, dtype),
            # With None, each part of the model gets sdpa if it has it.
            "attn_implementation": None if attention in ("auto", "sdpa") else attention,
        }
        if auto.__name__.startswith("AutoModel"):
            if not trust_remote_code and classes.is_own_code(settings, choice):
                raise needs_trust(
                    settings.architectures[0] if choice.is_own_head else f"this {settings.model_type} model"
                )
            options["trust_remote_code"] = trust_remote_code
        build = partial(getattr(auto, "from_config", None) or auto._from_config, settings, **options)
        bnb = None if stored else quantize.bitsandbytes_config(scheme.name, getattr(torch, dtype))
        sharded, checkpoint = bool(split and split.shards), {}
        if split and sharded:
            split.check_scheme(scheme.name)
            bnb = transformers.BitsAndBytesConfig.from_dict(stored) if stored else bnb
            built = shards.empty_model(build, bnb, split.mixed or options["dtype"])
            if weights == "pretrained" and not stored:
                checkpoint = shards.mapped_checkpoint(built, auto, model, trial.device)
            if weights == "pretrained" and (stored or adapter):
                trial.warn("a stored adapter or quantised checkpoint gets random values when it is sharded")
        elif weights == "pretrained":
            built = _from_checkpoint(trial, auto, model, settings if config else None, bnb, options, scheme)
            if stored and stored["quant_method"] == "bitsandbytes":
                stored_schemes.cast_plain_weights(built, options["dtype"])
        elif stored:
            built = quantize.random_model(build, stored_schemes.quantizer_for(trial, stored), trial.device)
        elif scheme.name == "figquant":
            built = quantize.random_figquant(build, scheme, trial.device)
        elif bnb:
            built = quantize.random_model(build, quantize.quantizer_for(bnb), trial.device)
        else:
            with trial.device:
                built = build()
            built.to(trial.device)  # some, such as wav2vec2, make a parameter in a way that ignores the default device
        if trial.device.type == "cpu":
            quantize.disable_cpu_repacking(built)
        if stored and quantize.scheme_of(built) == "none":
            raise stored_schemes.was_unpacked(scheme.name)
        device = torch.device("meta") if sharded else trial.device
        _verify(built, device, dtype, scheme.name, _settle_attention(trial, built, attention))
        if head == "auto" and (warning := classes.stand_in_warning(settings, built)):
            trial.warn(warning)
        for_all_layers = scheme.name != "none" and scheme.figquant_scope == "all-linear"
        if for_all_layers and (warning := quantize.too_little_packed(built, scheme.name)):
            trial.warn(warning)
        if adapter:
            adapter.put_on(built, trained=weights == "pretrained" and not sharded)
        if split:
            split.apply(built, choice.family)
        if split and sharded:
            shards.fill(built, checkpoint, trial.device, options["dtype"], split.offload)
        del checkpoint
        trial.track(split.outermost if split else built)
    return built, choice.family


def stored_scheme(model: str, config: dict[str, Any] | None, trust_remote_code: bool) -> str:
    """The scheme that the checkpoint in the folder `model` is already quantised with, or "none"."""
    adapter = lora.stored_adapter(model)
    stored = stored_schemes.settings_in(
        read_config(adapter.base if adapter else model, config or {}, trust_remote_code)
    )
    return stored_schemes.name_of(stored) if stored else "none"


def _from_checkpoint(
    trial: Trial, auto: Any, folder: str, settings: Any, bnb: Any, options: dict[str, Any], scheme: Scheme
) -> Any:
    if bnb:
        options = options | {"quantization_config": bnb}
    if settings:
        options = options | {"config": settings}
    options = options | {"use_kernels": False}  # newer versions fetch kernels from the hub, unasked, on a GPU
    # One device for the whole model: nothing is offloaded to make it fit.
    device = "cpu" if scheme.name == "figquant" else trial.device  # to_figquant moves one layer at a time
    with staged_copies():
        built, info = auto.from_pretrained(Path(folder), device_map={"": device}, output_loading_info=True, **options)
    if missing := sorted(info["missing_keys"]):
        trial.warn(f"{len(missing)} tensors are not in the checkpoint and are random, such as {missing[0]}")
    return quantize.to_figquant(built, scheme, trial.device) if scheme.name == "figquant" else built


def _settle_attention(trial: Trial, model: Any, attention: str) -> str:
    """What the model must have been built with. The default gives way in each part that has no sdpa."""
    if attention != "sdpa":
        return attention
    for part in model.modules():
        lacks_sdpa = not getattr(part, "_supports_sdpa", True) and part.config._attn_implementation != "sdpa"
        if lacks_sdpa and any("Attention" in type(module).__name__ for module in part.modules()):
            trial.warn(
                f"{type(part).__name__} has no sdpa, so it ran with attention={part.config._attn_implementation}"
            )
            return "auto"
    return attention if model._supports_sdpa else "auto"


def _verify(model: Any, device: torch.device, dtype: str, quantization: str, attention: str) -> None:
    """Raises if a library silently fell back to another device, dtype, quantisation or attention."""
    if stray := next((name for name, p in model.named_parameters() if p.device.type != device.type), None):
        raise RuntimeError(f"{stray} is not on {device}")
    sizes: Counter[torch.dtype] = Counter()
    for parameter in model.parameters():
        is_packed = parameter.itemsize == 1 or hasattr(parameter, "quant_state")  # FP8 is a scheme, not a dtype of ours
        if parameter.is_floating_point() and not is_packed:
            sizes[parameter.dtype] += parameter.numel()
    found = {
        "dtype": str(sizes.most_common(1)[0][0]).removeprefix("torch."),  # some models keep a few layers in float32
        "quantization": quantize.scheme_of(model),
        "attention": "auto" if attention == "auto" else model.config._attn_implementation,
    }
    for name, asked in (("dtype", dtype), ("quantization", quantization), ("attention", attention)):
        if found[name] != asked:
            raise RuntimeError(f"{name}={asked} was asked for, but the model was built with {found[name]}")
