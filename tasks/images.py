"""Random images, in the layout that a model takes them in. The arguments of its `forward` tell which that is."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from orchestrator import Trial

from .configs import setting
from .signatures import get_signature

Batch = dict[str, Any]

_DEFAULT_SIDE = 448
# Sizes that a model's processor sets, and its config does not.
_GEMMA4_TOKENS = 280
_SIGLIP2_PATCHES = 256
_PIX2STRUCT_PATCHES = 2048
_KOSMOS_PATCHES = 4096


def arguments_of(model: Any) -> set[str]:
    return set(get_signature(model.forward).parameters)


def takes_images(model: Any) -> bool:
    has_no_tower = getattr(model.config, "vision_config", True) is None
    return not has_no_tower and not {"pixel_values", "flattened_patches"}.isdisjoint(arguments_of(model))


@dataclass
class Images:
    """`each` images for each of `prompts` prompts. With no `side`, they are of the model's own size."""

    trial: Trial
    model: Any
    prompts: int
    each: int
    side: int | None

    def make(self) -> Batch:
        arguments = arguments_of(self.model)
        by_argument = (layout for name, layout in _BY_ARGUMENT.items() if name in arguments)
        layout = _BY_MODEL_TYPE.get(self.model.config.model_type) or next(by_argument, _whole)
        return layout(self)

    @property
    def count(self) -> int:
        return self.prompts * self.each

    def setting(self, *names: str, default: Any = None) -> Any:
        """Of the vision tower, or else of the whole model."""
        config = self.model.config
        tower = setting(config, "vision_config", "vq_config") or getattr(config, "encoder", None)
        return setting(tower, *names, default=setting(config, *names, default=default))

    def length(self, *names: str, default: int | None = None) -> int:
        """A setting that some configs give twice, for the height and the width."""
        return _twice(self.setting(*names, default=default))[0]

    @property
    def patch(self) -> int:
        return self.length("patch_size")

    @property
    def channels(self) -> int:
        return int(self.setting("num_channels", default=3))

    def tile(self) -> tuple[int, int]:
        """The height and the width, for a tower that takes one size only."""
        if (own := self.setting("image_size", "resolution")) is None:
            return _twice(self.side or _timm_side(self) or _DEFAULT_SIDE)
        if self.side and _twice(self.side) != _twice(own):
            self.trial.skip(f"this model's images are always {_twice(own)[0]} pixels a side; count each tile in images")
        return _twice(own)

    def grid(self, multiple: int = 1) -> int:
        """The patches along one side, for a tower that takes any size."""
        return max((self.side or _DEFAULT_SIDE) // (self.patch * multiple), 1) * multiple

    def pixels(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.model.dtype, device=self.trial.device)

    def plain_pixels(self, *shape: int) -> torch.Tensor:
        """All ones, for a model that reads their values. A prediction knows those of small tensors only.

        So it is one number seen many times, and holds on to the memory that the images would take.
        """
        pixels = self.ones(1, dtype=self.model.dtype).expand(shape)
        vars(pixels)["memory"] = self.pixels(*shape)
        return pixels

    def ones(self, *shape: int, dtype: torch.dtype = torch.long) -> torch.Tensor:
        return torch.ones(shape, dtype=dtype, device=self.trial.device)

    def for_each(self, value: Any) -> torch.Tensor:
        return torch.tensor([value] * self.count).to(self.trial.device)


def _twice(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


def _timm_side(images: Images) -> int | None:
    return int(stated["input_size"][-1]) if "input_size" in (stated := images.setting("pretrained_cfg") or {}) else None


def _whole(images: Images) -> Batch:
    """ViT, CLIP, LLaVA, Gemma 3 and Llama 4. A model that reads nothing else may be given another size."""
    if arguments_of(images.model).isdisjoint(("input_ids", "decoder_input_ids")):
        size = _twice(images.side or images.setting("image_size") or _timm_side(images) or 224)
    else:
        size = images.tile()
    return {"pixel_values": images.pixels(images.count, images.channels, *size)}


def _any_size(images: Images) -> Batch:
    """Pixtral, and the models that turn an image into codes."""
    unit = images.length("patch_size", default=16) * images.setting("spatial_merge_size", default=1)
    side = max((images.side or _DEFAULT_SIDE) // unit, 1) * unit
    return {"pixel_values": images.pixels(images.count, 3, side, side), "image_sizes": images.for_each([side, side])}


def _sized(images: Images) -> Batch:
    """LLaVA-NeXT cuts an image into the tiles of the nearest grid, and adds an overview."""
    if grids := images.setting("image_grid_pinpoints"):
        from transformers.models.llava_next.modeling_llava_next import image_size_to_num_patches

        tile = images.length("image_size")
        size = [images.side or tile] * 2
        tiles = image_size_to_num_patches(size, grids, tile)
        return {"pixel_values": images.pixels(images.count, tiles, 3, tile, tile), "image_sizes": images.for_each(size)}
    takes_any = images.setting("model_type") == "pixtral" or images.setting("codebook_size")
    return _any_size(images) if takes_any else _whole(images)


def _patch_list(images: Images) -> Batch:
    """Qwen-VL and its like: the patches of all images in one list, each with its frames."""
    merge = images.length("spatial_merge_size", "merge_size", "merge_kernel_size", default=1)
    grid, patch = images.grid(merge), images.patch
    batch = {"image_grid_thw": images.for_each([1, grid, grid])}
    if "image_merge_sizes" in arguments_of(images.model):
        batch["image_merge_sizes"] = images.for_each(merge)
    frames = images.setting("temporal_patch_size", "patch_temporal", default=1)
    flat = images.model.config.model_type not in ("kimi_k25", "paddleocr_vl")
    shape = (3 * frames * patch**2,) if flat else (3, patch, patch)
    return batch | {"pixel_values": images.pixels(images.count * grid**2, *shape)}


def _patch_list_without_time(images: Images) -> Batch:
    grid = images.grid(2)
    pixels = images.pixels(images.count * grid**2, 3 * images.patch**2)
    return {"pixel_values": pixels, "image_grid_hw": images.for_each([grid, grid])}


def _patch_strip(images: Images) -> Batch:
    """MiniCPM-V: the patches of all images side by side."""
    grid, patch = images.grid(4), images.patch
    pixels = images.pixels(1, 3, patch, images.count * grid**2 * patch)
    return {"pixel_values": pixels, "target_sizes": images.for_each([grid, grid])}


def _patch_rows(images: Images) -> Batch:
    """SigLIP 2: a row of patches for each image."""
    merge = images.setting("downsample_factor", default=1)
    grid = images.grid(merge) if images.side or merge > 1 else math.isqrt(_SIGLIP2_PATCHES)
    return {
        "pixel_values": images.pixels(images.count, grid**2, 3 * images.patch**2),
        "pixel_attention_mask": images.ones(images.count, grid**2, dtype=torch.int32),
        "spatial_shapes": images.for_each([grid, grid]),
    }


def _placed_patches(images: Images) -> Batch:
    """Gemma 4 scales an image to its budget of tokens, and pads it to that. A given size is its own budget."""
    pool, patch = images.setting("pooling_kernel_size"), images.patch
    across = images.grid(pool) // pool if images.side else math.isqrt(_GEMMA4_TOKENS)
    tokens = across**2 if images.side else _GEMMA4_TOKENS
    if images.model.config.model_type == "gemma4_unified":  # it has no tower to pool the patches
        patch, pool = patch * pool, 1
    places = [[x, y] for y in range(across * pool) for x in range(across * pool)]
    places += [[-1, -1]] * (tokens * pool**2 - len(places))
    pixels = images.pixels(images.count, len(places), 3 * patch**2)
    return {"pixel_values": pixels, "image_position_ids": images.for_each(places)}


def _pooled_crops(images: Images) -> Batch:
    """Molmo: an overview and one crop of each image, whose patches are pooled two by two."""
    grid = images.tile()[0] // images.patch
    places = torch.arange(2 * grid**2).view(2, grid, grid)
    places = torch.nn.functional.pad(places, (0, grid % 2, 0, grid % 2), value=-1)
    pools = places.unfold(1, 2, 2).unfold(2, 2, 2)
    batch = {
        "pixel_values": images.pixels(2 * images.count, grid**2, 3 * images.patch**2),
        "image_token_pooling": pools.reshape(-1, 4).repeat(images.count, 1).to(images.trial.device),
        "image_grids": images.for_each([pools.shape[1]] * 4),
        "image_num_crops": images.for_each(2),
    }
    if "image_position_ids" in arguments_of(images.model):
        batch["image_position_ids"] = images.ones(2 * images.count, grid**2, 3)
    return batch


def _by_prompt(images: Images) -> Batch:
    """Idefics and SmolVLM. They look at the pixels, to drop images that are all zeros, so these are not random."""
    shape = (images.prompts, images.each, 3, *images.tile())
    batch = {"pixel_values": images.plain_pixels(*shape)}
    if images.model.config.model_type == "granite_docling":
        batch["pixel_attention_mask"] = images.ones(*shape[:2], dtype=torch.bool)
    return batch


def _tiles_by_prompt(images: Images) -> Batch:
    """Llama 3.2 pads every image to its greatest number of tiles."""
    shape = (images.prompts, images.each, images.setting("max_num_tiles"))
    return {
        "pixel_values": images.pixels(*shape, 3, *images.tile()),
        "aspect_ratio_ids": images.ones(*shape[:2]),
        "aspect_ratio_mask": images.ones(*shape),
    }


def _two_sizes(images: Images) -> Batch:
    side = images.model.config.high_res_vision_config.image_size
    return _whole(images) | {"high_res_pixel_values": images.pixels(images.count, 3, side, side)}


def _numbered_patches(images: Images) -> Batch:
    """Pix2Struct and Kosmos-2.5: each patch starts with its row and column."""
    most = _PIX2STRUCT_PATCHES if images.model.config.model_type == "pix2struct" else _KOSMOS_PATCHES
    width = 2 + images.setting("patch_embed_hidden_size")
    patches = (images.side // 16) ** 2 if images.side else most
    return {"flattened_patches": images.pixels(images.count, patches, width)}


def _bare_patches(images: Images) -> Batch:
    """Fuyu has no tower."""
    return {"pixel_values": images.pixels(images.count, images.grid() ** 2, 3 * images.patch**2)}


def _token_squares(images: Images) -> Batch:
    """Inkling: the square of pixels behind each token, with the channels last."""
    merge = images.setting("spatial_merge_size", default=1)
    grid, side = images.grid(merge) // merge, images.patch * merge
    if "image_grid_thw" not in arguments_of(images.model):
        frames = images.setting("temporal_patch_size")
        return {"pixel_values": images.pixels(images.count * grid**2, frames, side, side, 3)}
    pixels = images.pixels(images.count * grid**2, side, side, 3)
    return {"pixel_values": pixels, "image_grid_thw": images.for_each([1, grid, grid])}


_BY_MODEL_TYPE: dict[str, Callable[[Images], Batch]] = {
    "fuyu": _bare_patches,
    "idefics": _by_prompt,
    **dict.fromkeys(("inkling_mm_model", "inkling2", "inkling2_loop"), _token_squares),
}
# The first that the model's forward has.
_BY_ARGUMENT: dict[str, Callable[[Images], Batch]] = {
    "image_grid_thw": _patch_list,
    "image_grid_hw": _patch_list_without_time,
    "target_sizes": _patch_strip,
    "spatial_shapes": _patch_rows,
    "image_token_pooling": _pooled_crops,
    "image_position_ids": _placed_patches,
    "pixel_attention_mask": _by_prompt,
    "aspect_ratio_ids": _tiles_by_prompt,
    "high_res_pixel_values": _two_sizes,
    "flattened_patches": _numbered_patches,
    "image_sizes": _sized,
}
