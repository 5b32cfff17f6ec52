"""The jobs with which `vramsweep calibrate` verifies the memory rules. Each fits an 8 GB card and downloads nothing."""

import json
from pathlib import Path
from typing import Any

type Jobs = dict[str, dict[str, Any]]
"""Cases of a sweep, by job name."""

_TASK_MODULE = "orchestrator.tasks.verification"
_RESNET_50_CONFIG = {"model_type": "resnet", "architectures": ["ResNetForImageClassification"]}


def create_jobs(directory: Path, half_dtype: str) -> Jobs:
    """Writes a model config into `directory`. `half_dtype` is the 16-bit dtype that the GPU supports."""
    resnet_directory = directory / "resnet-50"
    resnet_directory.mkdir()
    (resnet_directory / "config.json").write_text(json.dumps(_RESNET_50_CONFIG))

    attention = {"task": f"{_TASK_MODULE}:run_attention", "dtype": half_dtype}
    mixed_precision = {"task": "train", "dtype": "float32", "autocast": half_dtype}
    decoder = {"config": {"num_hidden_layers": 4}, "batch_size": 2, "seq_len": 1024}
    llama = decoder | {"task": "train", "model": "tinyllama-1.1b-chat", "dtype": half_dtype}
    return {
        "products": {"task": f"{_TASK_MODULE}:run_products"},
        **{f"attention-{name}": attention | {"backend": name} for name in ("cudnn", "flash", "efficient", "math")},
        "convolution": mixed_precision | {"model": str(resnet_directory), "batch_size": 32},
        "prefill-float32": llama | {"task": "prefill", "dtype": "float32"},
        "mixed-precision": mixed_precision | decoder | {"model": "smollm2-135m"},
        "lora": llama | {"method": "lora"},
        "nf4": llama | {"method": "qlora", "quantization": "nf4", "checkpointing": True},
        "generation": decoder | {"task": "generate", "model": "qwen3-0.6b", "dtype": half_dtype, "new_tokens": 16},
        "fsdp": llama | mixed_precision | {"parallel": "fsdp", "world_size": 8, "peers": "emulated"},
    }
