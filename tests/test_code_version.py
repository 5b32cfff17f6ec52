"""A row is reused only while vramsweep's own measuring or predicting code is what it was."""

import json
from pathlib import Path

import pytest
from support import rows, trial_of, write

from orchestrator import code_version
from orchestrator.executors.ray.code_upload import copy_package
from orchestrator.sweep.locate import presets

LISTING = """
    import sys
    from orchestrator.tasks.train import train

    def task(trial, model: str):
        train(trial, model, seq_len=8, method="lora", quantization="nf4")
        trial.save("files", [m.__file__ for name, m in sys.modules.items() if name.startswith("orchestrator.")])
"""


@pytest.mark.parametrize("predicted", [False, True])
def test_the_digest_covers_every_module_that_a_trial_imports(here, predicted):
    write("listing.py", LISTING)
    result = trial_of("listing.py:task", predict=predicted, model=str(presets()["toy-llama"]), warmup=0, steps=1)
    imported = {Path(file).resolve() for file in json.loads(result.files["files"])}
    assert len(imported) > 40
    assert imported <= {path.resolve() for path in code_version.sources(predicted)}


def test_a_changed_kernel_rule_predicts_again_and_a_changed_report_does_not(here):
    package = copy_package(here / "site")
    write("t.py", "import torch\ndef task(trial): torch.ones(8, device=trial.device)")

    def row_after_editing(name):
        with (package / name).open("a") as file:
            file.write("\n")
        return rows("predict", "t.py:task", env={"PYTHONPATH": str(here / "site")})[0]["row_id"]

    first = row_after_editing("__init__.py")
    assert row_after_editing("present/report/compose.py") == first
    assert row_after_editing("prediction/kernels/attention.py") != first
