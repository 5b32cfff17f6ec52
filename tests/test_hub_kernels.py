"""Rows record transformers' hub kernels, and the variables that select kernels are in the fingerprint."""

import re
from pathlib import Path

import pytest
from support import trial_of, write

from orchestrator import prediction
from orchestrator.machine.hardware import FINGERPRINT_VARIABLES

# The default mapping has no CPU kernels, so the task registers local repositories and downloads nothing.
TASK = """
    import kernels, torch, transformers

    class Norm(torch.nn.Module):
        def forward(self, hidden_states):
            return hidden_states * self.weight

    class Rotary(torch.nn.Module):
        def forward(self, q, k, cos, sin, unsqueeze_dim=1):
            return q, k

    class Repository:
        def __init__(self, layer, is_reachable):
            self.layer, self.is_reachable = layer, is_reachable

        def load(self):
            if not self.is_reachable:
                raise FileNotFoundError("offline")
            return self.layer

    def task(trial, model_directory: str, is_reachable: bool = True, train: bool = False):
        kernels.register_kernel_mapping({
            "RMSNorm": {"cpu": Repository(Norm, is_reachable)},
            "rotary_pos_emb": {"cpu": {
                kernels.Mode.INFERENCE: Repository(Rotary, False),
                kernels.Mode.TRAINING: Repository(Rotary, is_reachable),
            }},
        })
        model = transformers.AutoModelForCausalLM.from_pretrained(model_directory).to(trial.device).train(train)
        model(torch.zeros(1, 4, dtype=torch.long, device=trial.device))
"""


@pytest.fixture(scope="module")
def run_task(tmp_path_factory):
    import transformers

    directory = tmp_path_factory.mktemp("hub_kernels")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes)).save_pretrained(directory / "model")
    task = f"{write(directory / 'kernel_task.py', TASK)}:task"

    def run(**params):
        row = trial_of(task, model_directory=str(directory / "model"), **params).columns
        assert row["status"] == "ok", row["error"]
        return row

    return run


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, "RMSNorm"),
        ({"train": True}, "RMSNorm+rotary_pos_emb"),
        ({"is_reachable": False}, "none"),
        ({"env": {"USE_HUB_KERNELS": "0"}}, "none"),
    ],
    ids=str,
)
def test_a_measured_row_names_the_replaced_layers(run_task, params, expected):
    assert run_task(**params)["hub_kernels"] == expected


@pytest.mark.parametrize(("env", "has_warning"), [(None, True), ({"USE_HUB_KERNELS": "0"}, False)], ids=str)
def test_a_prediction_warns_if_a_gpu_would_fetch_kernels(run_task, env, has_warning):
    row = run_task(predict=True, env=env)
    assert (row["hub_kernels"], "would fetch custom kernels" in (row["warnings"] or "")) == ("none", has_warning)


def test_every_variable_that_a_prediction_rule_reads_is_in_the_fingerprint():
    package = Path(prediction.__file__).parent
    sources = [path.read_text() for path in package.rglob("*.py") if "sandbox" not in path.relative_to(package).parts]
    names = set(re.findall(r'(?:environ\.get\(|environ\[|getenv\()"(\w+)"', "".join(sources)))
    assert "CUBLAS_WORKSPACE_CONFIG" in names and names - set(FINGERPRINT_VARIABLES) == set()
