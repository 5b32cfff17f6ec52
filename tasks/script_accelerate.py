"""Follows accelerate's launcher: what it sets up for a script, and what it leaves out."""

import os
from pathlib import Path
from unittest import mock

import torch

_SETTINGS = ("ACCELERATE_", "FSDP_", "PARALLELISM_CONFIG_")


def follow_accelerate_config(path: Path) -> None:
    """Set the variables by which `accelerate launch` hands its config to a script. Its count of GPUs is not one."""
    from accelerate.commands import launch
    from accelerate.utils import launch as environments

    asked = launch.launch_command_parser().parse_args(["--config_file", str(path), "script"])
    settings = launch._validate_launch_command(asked)[0]
    if settings.use_megatron_lm:
        raise NotImplementedError("Megatron-LM is not supported")
    settings.num_machines = 1
    with mock.patch.object(environments, "is_port_in_use", return_value=False):  # no port will be opened
        if settings.use_deepspeed:
            settings.deepspeed_multinode_launcher = "standard"
            variables = environments.prepare_deepspeed_cmd_env(settings)[1]
        else:
            variables = environments.prepare_multi_gpu_env(settings)
    os.environ.update({name: value for name, value in variables.items() if name.startswith(_SETTINGS)})


def why_not_as_asked(device: torch.device) -> str | None:
    """A warning if accelerate, which Trainer uses too, has quietly dropped the script's FSDP."""
    if device.type == "cpu" and os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":  # it sets this itself too
        return "accelerate has no FSDP on a CPU, so the model was not sharded; use a GPU, or `vramsweep predict`"
    return None
