"""An empty task with the imports of a real one."""

import torch  # noqa: F401
from transformers import AutoConfig, AutoModelForCausalLM  # noqa: F401

from orchestrator import Trial


def empty(trial: Trial) -> None:
    pass
