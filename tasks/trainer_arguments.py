"""A setting of `train` as arguments of transformers' Trainer."""

from typing import Any

_OPTIMIZERS = {
    "adamw": "adamw_torch",
    "adamw-fused": "adamw_torch_fused",
    "sgd": "sgd",
    "adafactor": "adafactor",
    "adamw-8bit": "adamw_bnb_8bit",
    "paged-adamw": "paged_adamw_32bit",
    "paged-adamw-8bit": "paged_adamw_8bit",
}


def arguments(params: dict[str, Any]) -> dict[str, Any]:
    found = {
        "per_device_train_batch_size": params["batch_size"],
        "gradient_accumulation_steps": params["accumulation"],
        "gradient_checkpointing": params["checkpointing"],
        "optim": _OPTIMIZERS[params["optimizer"]],
    }
    if params["autocast"] != "none":
        found["bf16" if params["autocast"] == "bfloat16" else "fp16"] = True
    if params["compile"]:
        found["torch_compile"] = True
    if params["offload"] or params["parallel"] in ("fsdp", "fsdp-no-reshard"):
        fsdp = {"reshard_after_forward": params["parallel"] != "fsdp-no-reshard", "cpu_offload": params["offload"]}
        found |= {"fsdp": True, "fsdp_config": fsdp}
    return found


def describe(params: dict[str, Any]) -> tuple[str, str]:
    """A lead, and the code that follows it."""
    listed = ", ".join(f"{name}={value!r}" for name, value in arguments(params).items())
    lead = f"Trainer's arguments, for a model loaded in {params['dtype']}"
    if params["quantization"] != "none":
        lead += f" and quantised to {params['quantization']}"
    if params["method"] != "full":
        lead += f" with adapters of rank {params['lora_rank']}"
    if (ranks := params.get("world_size") or 1) > 1:
        lead += f", under `torchrun --nproc-per-node {ranks}`"
    if params["loss"] == "chunked":
        lead += ". Trainer's own loss is not chunked; TRL's SFTTrainer takes the same arguments, and its loss is"
    return lead, f"TrainingArguments({listed})"
