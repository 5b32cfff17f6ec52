"""Builds the parts of ACE-Step 1.5, from a checkpoint folder or with random weights."""

from pathlib import Path
from typing import Any, NamedTuple

import torch


class Part(NamedTuple):
    folder: str  # inside a checkpoint
    class_name: str
    published: dict[str, Any]  # where the class's defaults are not the published sizes
    toy: dict[str, Any]


_TOY = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_TOY_STACK = _TOY | {"num_hidden_layers": 2}
_TOY_CONDITION = _TOY | {
    "text_hidden_dim": 32,
    "num_lyric_encoder_hidden_layers": 2,
    "num_timbre_encoder_hidden_layers": 2,
}
_VAE = {"downsampling_ratios": [2, 4, 4, 6, 10], "sampling_rate": 48_000}
_TOY_VAE = {"decoder_channels": 4, "channel_multiples": [1] * 5}


def _qwen3(folder: str, class_name: str, layers: int, hidden: int, mlp: int, heads: int, vocabulary: int) -> Part:
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
    }
    return Part(folder, class_name, sizes, _TOY_STACK | {"vocab_size": 512})


PARTS = {
    "dit": Part("transformer", "AceStepTransformer1DModel", {}, _TOY_STACK),
    "condition-encoder": Part("condition_encoder", "AceStepConditionEncoder", {}, _TOY_CONDITION),
    "audio-tokenizer": Part("audio_tokenizer", "AceStepAudioTokenizer", {}, _TOY | {"fsq_dim": 32}),
    "audio-detokenizer": Part("audio_token_detokenizer", "AceStepAudioTokenDetokenizer", {}, _TOY),
    "vae": Part("vae", "AutoencoderOobleck", _VAE, _TOY_VAE),
    "text-encoder": _qwen3("text_encoder", "Qwen3Model", 28, 1024, 3072, 16, 151_669),
    "lm-0.6b": _qwen3("acestep-5Hz-lm-0.6B", "Qwen3ForCausalLM", 28, 1024, 3072, 16, 217_204),
    "lm-1.7b": _qwen3("acestep-5Hz-lm-1.7B", "Qwen3ForCausalLM", 28, 2048, 6144, 16, 217_204),
    "lm-4b": _qwen3("acestep-5Hz-lm-4B", "Qwen3ForCausalLM", 36, 2560, 9728, 32, 217_204),
}


def class_of(name: str) -> Any:
    class_name = PARTS[name].class_name
    if class_name.startswith("Qwen3"):
        import transformers

        transformers.logging.disable_progress_bar()
        return getattr(transformers, class_name)
    try:
        import diffusers
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{name} needs diffusers: install vramsweep with its extra 'ace-step'") from error
    return getattr(diffusers, class_name)


def build_part(name: str, checkpoint: Path | None, toy: bool, dtype: torch.dtype, device: torch.device) -> Any:
    net = _pretrained(name, checkpoint, dtype, device) if checkpoint else _random(name, toy, dtype, device)
    for module in net.modules():
        # Weight normalisation derives this copy anew for every pass, so it is working memory and not a weight.
        if hasattr(module, "weight_g"):
            vars(module).pop("weight", None)
    return net.eval()


def _random(name: str, toy: bool, dtype: torch.dtype, device: torch.device) -> Any:
    part, kind = PARTS[name], class_of(name)
    sizes = part.published | (part.toy if toy else {})
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)  # otherwise it is built in float32, which may not fit
    try:
        with device:
            return kind(kind.config_class(**sizes)) if hasattr(kind, "config_class") else kind(**sizes)
    finally:
        torch.set_default_dtype(usual)


def _pretrained(name: str, checkpoint: Path, dtype: torch.dtype, device: torch.device) -> Any:
    folder, kind = checkpoint / PARTS[name].folder, class_of(name)
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"checkpoint: {folder} holds no config.json, so {name} cannot be measured")
    precision = {"dtype" if hasattr(kind, "config_class") else "torch_dtype": dtype}
    return kind.from_pretrained(folder, **precision).to(device)
