"""Puts images and sound into a prompt: the tokens that stand for them, and the masks that mark those."""

from dataclasses import replace
from typing import Any

import torch

from orchestrator import Trial

from .audio import make_clips
from .configs import setting
from .images import Batch, Images, arguments_of
from .parallel import as_root
from .signatures import get_signature

# The setting that holds an image's number of tokens, where a config states it.
_STATED_COUNTS = {
    "gemma3": "mm_tokens_per_image",
    "llava": "image_seq_length",
    "blip-2": "num_query_tokens",
    "instructblip": "num_query_tokens",
}
_MARKS = ("mm_token_type_ids", "moe_mm_token_type_ids")


def name_placeholders(config: Any) -> None:
    """Some configs leave it to the tokenizer which token stands for an image or a sound. Any will do."""
    for back, name in enumerate(("image_token_id", "audio_token_id"), start=1):
        if getattr(config, name, 0) is None:
            setattr(config, name, config.get_text_config().vocab_size - back)


def special_ids(config: Any) -> list[int]:
    """Those that must not be drawn at random."""
    kinds = ("image", "video", "vision_start", "vision_end", "image_start", "image_end", "audio")
    return [token for kind in kinds if (token := getattr(config, f"{kind}_token_id", None))]


def add_images(images: Images, ids: torch.Tensor) -> Batch:
    """`ids` is changed in place."""
    model, arguments = images.model, arguments_of(images.model)
    if "cross_attention_mask" in arguments:  # the text looks at the tiles, which take no tokens
        batch = images.make()
        return batch | {"cross_attention_mask": images.ones(*ids.shape, *batch["aspect_ratio_mask"].shape[1:])}
    if "image_attention_mask" in arguments:
        return images.make() | {"image_attention_mask": images.ones(*ids.shape, images.each)}
    if "image_embeds_position_mask" in arguments:
        places = torch.zeros_like(ids)
        _place(images.trial, places, 1, model.config.latent_query_num, images.each, "images")
        return images.make() | {"image_embeds_position_mask": places}
    if (token := _image_token(model)) is None:
        if images.each > 1:
            images.trial.skip(f"a {model.config.model_type} model takes one image with each text")
        return images.make()
    start = setting(model.config, "vision_start_token_id", "image_start_token_id")
    end = getattr(model.config, "image_end_token_id", None)
    _place(images.trial, ids, token, _tokens_of_an_image(images), images.each, "images", start, end)
    batch = {name: (ids == token).int() for name in _MARKS if name in arguments}
    if "token_type_ids" in arguments:
        batch["token_type_ids"] = (ids == token).long()
    if "qformer_input_ids" in arguments:  # the same prompt, without the image
        words = min(ids.shape[1] - model.config.num_query_tokens, model.config.qformer_config.max_position_embeddings)
        batch["qformer_input_ids"] = images.ones(len(ids), words)
    return batch | images.make()


def add_clips(trial: Trial, model: Any, ids: torch.Tensor, seconds: int | None) -> Batch:
    """`ids` is changed in place."""
    if model.config.model_type == "voxtral_realtime":  # every token has its own stretch of sound added to it
        if seconds:
            trial.skip("this model hears sound for as long as seq_len says; leave out audio_seconds")
        shape = (len(ids), model.config.audio_config.num_mel_bins, ids.shape[1] * model.config.audio_length_per_tok)
        return {"input_features": torch.randn(shape, dtype=model.dtype, device=trial.device)}
    tokens = _count(model, "get_audio_features", make_clips(trial, model, 1, seconds))
    torch.cuda.empty_cache()
    _place(trial, ids, model.config.audio_token_id, tokens, 1, "clips")
    return make_clips(trial, model, len(ids), seconds)


def _image_token(model: Any) -> int | None:
    if codes := getattr(model.base_model, "vocabulary_mapping", None):
        return int(codes.image_token_id)
    token: int | None = setting(model.config, "image_token_id", "image_token_index")
    return token


def _tokens_of_an_image(images: Images) -> int:
    config = images.model.config
    if name := _STATED_COUNTS.get(config.model_type):
        return int(getattr(config, name))
    if config.model_type.startswith("qwen"):
        merge = config.vision_config.spatial_merge_size
        return int(images.grid(merge) // merge) ** 2
    tokens = _count(images.model, "get_image_features", replace(images, prompts=1, each=1).make())
    torch.cuda.empty_cache()
    return tokens


def _count(model: Any, method: str, one: Batch) -> int:
    """The tokens that one image or clip becomes. Each architecture has its own rule, so its tower is run to see."""
    owner = next((part for part in (model.base_model, model) if hasattr(part, method)), None)
    if owner is None:
        raise NotImplementedError(f"a prompt cannot be made for a {model.config.model_type} model; write a task for it")
    if not hasattr(model, "unshard") and any(hasattr(part, "unshard") for part in model.modules()):
        raise NotImplementedError(f"with adapters under FSDP, a {model.config.model_type} model takes only text")
    encode = getattr(owner, method)
    known = get_signature(encode).parameters
    with torch.no_grad():
        output = as_root(model, encode)(
            **{name: value for name, value in one.items() if name in known or "args" in known}
        )
    features: Any = output
    if isinstance(output, dict):
        features = output.get("pooler_output", output.get("last_hidden_state"))
        if "deepstack_features" in output and features is None:  # Granite: pairs of a layer and what is added there
            features = output["deepstack_features"][0][1]
    parts = features if isinstance(features, list | tuple) else [features]
    return sum(part.shape[:-1].numel() for part in parts)


def _place(
    trial: Trial,
    ids: torch.Tensor,
    token: int,
    length: int,
    count: int,
    what: str,
    start: int | None = None,
    end: int | None = None,
) -> None:
    """`count` runs of `length` tokens. Before each is the token `start`, or one of text, which keeps two apart."""
    span = 1 + length + (end is not None)
    if count * span > ids.shape[1]:
        trial.skip(f"the {what} alone take {count * span:,} tokens, which is more than seq_len")
    for first in range(0, count * span, span):
        if start is not None:
            ids[:, first] = start
        ids[:, first + 1 : first + 1 + length] = token
        if end is not None:
            ids[:, first + span - 1] = end
