"""Checkpoints that are already quantised. Their configs say how, in `quantization_config`."""

from pathlib import Path
from typing import Any

import torch

from orchestrator import Trial

_KEYS = ("quantization_config", "compression_config")  # the second is compressed-tensors' older name
# Some tools leave the config as it was, and write a file of their own beside it, which transformers does not read.
_OTHER_FILES = "*quant*_config.json"


def settings_in(config: Any) -> dict[str, Any] | None:
    holders = (config, config.get_text_config(decoder=True))
    found = next(filter(None, (getattr(holder, key, None) for key in _KEYS for holder in holders)), None)
    if not found:
        mlx = getattr(config, "quantization", None)
        return {"quant_method": "mlx"} if isinstance(mlx, dict) and "bits" in mlx else None
    settings: dict[str, Any] = found if isinstance(found, dict) else found.to_dict()
    method = settings.get("quant_method")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):  # the oldest of these name no method
        method = "bitsandbytes"
    return settings | {"quant_method": getattr(method, "value", method) or "a scheme that its config does not name"}


def forget(config: Any) -> None:
    for holder in (config, config.get_text_config(decoder=True)):
        for key in _KEYS:
            vars(holder).pop(key, None)


def refuse_other_files(folder: str) -> None:
    """For a checkpoint whose config names no scheme."""
    if other := next(Path(folder).glob(_OTHER_FILES), None):
        raise ValueError(
            f"the checkpoint is quantised as {other.name} says, which transformers does not read; "
            "use one whose config.json has a quantization_config, or remove that file if the weights are plain"
        )


def name_of(settings: dict[str, Any]) -> str:
    if settings["quant_method"] != "bitsandbytes":
        return str(settings["quant_method"])
    return "int8" if settings.get("load_in_8bit") else str(settings.get("bnb_4bit_quant_type", "fp4"))


def quantizer_for(trial: Trial, settings: dict[str, Any]) -> Any:
    """One that builds the scheme's layers for random weights."""
    from transformers.quantizers import AutoHfQuantizer

    from .packed.quantizer import PackedQuantizer

    if settings["quant_method"] == "bitsandbytes":
        return AutoHfQuantizer.from_config(settings, pre_quantized=True)
    quantizer = PackedQuantizer(settings)
    trial.discard_times(quantizer.warning)
    return quantizer


def cast_plain_weights(model: Any, dtype: torch.dtype) -> None:
    """In a bitsandbytes checkpoint, transformers leaves the weights that are not packed in their saved dtype."""
    in_float32 = model._get_dtype_plan(dtype)
    for path, parameter in model.named_parameters():
        is_plain = type(parameter) is torch.nn.Parameter and parameter.is_floating_point() and path.endswith("weight")
        if is_plain and parameter.dtype != dtype and not any(part in path for part in in_float32):
            # By way of the host, so that the new tensor can take the old one's place.
            device, values = parameter.device, parameter.detach().cpu().to(dtype)
            parameter.data = parameter.new_empty(0)
            parameter.data = values.to(device)


def was_unpacked(name: str) -> RuntimeError:
    return RuntimeError(
        f"transformers did not keep the checkpoint in {name}, for want of the scheme's kernels on this device; "
        "install them, or see its packed size with weights=random"
    )
