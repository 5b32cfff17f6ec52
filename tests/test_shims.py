"""The shims: they wait for their library to be imported, and a target that is missing ends the prediction."""

import importlib.util
from importlib import metadata
from pathlib import Path

import pytest
import torch
from support import trial_of, write

from orchestrator.prediction.errors import Untraceable
from orchestrator.prediction.shims import patching
from orchestrator.sweep.locate import presets

FIGURES = ("peak_allocated_bytes", "peak_reserved_bytes")

# No line of it imports a library by name, so the warm server has none until a trial has used it.
TASKS = """
    import contextlib, importlib, sys
    import torch

    def loaded():
        return {"loaded": " ".join(name for name in ("bitsandbytes", "transformers") if name in sys.modules)}

    def plain(trial):
        torch.ones(1000, device=trial.device)
        return loaded()

    def through_a_helper(trial):
        before = loaded()
        import helper
        return before

    def forgiving(trial):
        with contextlib.suppress(BaseException):
            importlib.import_module("transformers.modeling_utils")
"""

# It needs the shims of both libraries: the folder has no weights, and tokens are picked from unknown logits.
HELPER = f"""
    import torch
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    model = AutoModelForCausalLM.from_pretrained(
        {str(presets()["toy-llama"])!r},
        dtype=torch.bfloat16,
        quantization_config=BitsAndBytesConfig(load_in_4bit=True),
        device_map="cuda",
    )
    model.generate(torch.ones(2, 16, dtype=torch.long, device="cuda"), max_new_tokens=2)
"""


def predicted(task, **params):
    return trial_of(task, predict=True, **params).columns


def test_it_makes_no_difference_who_imports_a_library_or_when(tmp_path):
    tasks, helper = write(tmp_path / "late_imports.py", TASKS), write(tmp_path / "helper.py", HELPER)
    plain = predicted(f"{tasks}:plain")
    late, preloaded = (predicted(f"{tasks}:through_a_helper") for _ in range(2))
    script = predicted("script", script=str(helper))
    for row in (plain, late, preloaded, script):
        assert row["status"] == "ok", row["error"]
    assert (plain["loaded"], late["loaded"], preloaded["loaded"]) == ("", "", "bitsandbytes transformers")
    for name in FIGURES:
        assert late[name] == preloaded[name] == script[name] > 0


def edited_copy(library, file, old, new, folder):
    """The installed library in `folder`, with a name changed throughout one of its files."""
    installed = Path(importlib.util.find_spec(library).origin).parent
    write(folder / library / file, (installed / file).read_text().replace(old, new))
    for entry in installed.iterdir():
        if entry.name not in (file, "__pycache__"):
            (folder / library / entry.name).symlink_to(entry)


def test_a_renamed_target_fails_only_a_task_that_imports_its_library(tmp_path):
    folder, tasks = tmp_path / "libraries", write(tmp_path / "renamed_targets.py", TASKS)
    edited_copy("transformers", "modeling_utils.py", "_get_resolved_checkpoint_files", "_find_files", folder)
    write(folder / "bitsandbytes" / "__init__.py", "raise RuntimeError('broken')")
    before, forgiving, after = (
        predicted(f"{tasks}:{name}", env={"PYTHONPATH": str(folder)}) for name in ("plain", "forgiving", "plain")
    )
    assert (before["status"], forgiving["status"], after["status"]) == ("ok", "error", "ok")
    target, version = "transformers.modeling_utils:_get_resolved_checkpoint_files", metadata.version("transformers")
    assert f"{target}, which transformers {version} does not have" in forgiving["error"]


@pytest.mark.parametrize(
    ("patch", "target"),
    [
        (lambda target: patching.replace(target, None), "torch.cuda:renamed"),
        (lambda target: patching.wrap(target, print), "torch.renamed:function"),
        (lambda target: patching.replace_kernel(target, print, "Meta"), "aten::softmax.renamed"),
        (lambda target: patching.when_imported(target, print), "torch.utils.renamed"),
    ],
    ids=["attribute", "module", "operator", "awaited module"],
)
def test_each_kind_of_target_is_checked(patch, target):
    with pytest.raises(Untraceable) as raised:
        patch(target)
    assert f"{target}, which torch {torch.__version__} does not have" in str(raised.value)
