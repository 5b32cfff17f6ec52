"""A script has a module named `orchestrator`, and a prediction still finds its own code."""

import ast
import json
from pathlib import Path

import pytest
from support import predicted_script, printed, write

ROOT = Path(__file__).parents[1]


@pytest.fixture
def _taken(here):
    write("orchestrator/__init__.py", "NAME = 'mine'")
    write("orchestrator/tasks.py", "class Job: pass")


@pytest.mark.usefixtures("_taken")
@pytest.mark.parametrize("first", ["", "import orchestrator.tasks"])
def test_tensors_and_made_up_numbers_are_saved_and_loaded(first):
    source = f"""
        import json, pickle, torch
        {first}
        x = torch.randn(3, 5, device="cuda")
        loss = x.sum().item()
        torch.save(dict(x=x, loss=loss, right=(x > 0).sum().item()), "saved.pt")
        back = torch.load("saved.pt")
        same = back["loss"] == pickle.loads(pickle.dumps(loss)) == loss

        import orchestrator.tasks
        job = pickle.loads(pickle.dumps(orchestrator.tasks.Job()))
        print(json.dumps([back["x"].shape, back["x"].is_cuda, same, orchestrator.NAME, type(job).__module__]))
    """
    assert printed(predicted_script(source)) == [[3, 5], True, True, "mine", "orchestrator.tasks"]


@pytest.mark.usefixtures("_taken")
def test_a_quantised_checkpoint_is_loaded():
    config = {"model_type": "llama", "dtype": "float16", "hidden_size": 128, "intermediate_size": 128}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 8}
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    write("model/config.json", json.dumps(config | {"quantization_config": scheme}))
    source = """
        import io, json, orchestrator.tasks, sys, torch, transformers

        model = transformers.AutoModelForCausalLM.from_pretrained("model", device_map="auto")
        layer = model.model.layers[0].mlp.up_proj
        torch.save(layer, io.BytesIO())
        size = sum(each.nbytes for each in layer.state_dict().values())
        print(json.dumps([size < 128 * 128, sys.modules["orchestrator.tasks"] is orchestrator.tasks]))
    """
    assert printed(predicted_script(source)) == [True, True]


def test_code_that_runs_inside_a_script_imports_none_of_ours_late():
    """Such an import would search the script's module. `own_name.import_own` is the way."""
    patterns = [f"orchestrator/{folder}/**/*.py" for folder in ("prediction", "measure", "reads")]
    files = [file for each in (*patterns, "tasks/script*.py", "tasks/packed/*.py") for file in ROOT.glob(each)]
    late = [
        f"{file}:{node.lineno}"
        for file in files
        for function in ast.walk(ast.parse(file.read_text()))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Import | ast.ImportFrom)
        and ast.unparse(node).split()[1].startswith((".", "orchestrator"))
    ]
    assert files and late == []
