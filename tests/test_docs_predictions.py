"""Every sweep in the README and the manual is predicted without an error, on the installed libraries.

This catches an operator, setting or patch target that a new release of torch or transformers adds or moves.
"""

import re
import shutil

import pytest
from manual import PAGES, ROOT, read_blocks, read_commands
from support import rows, vramsweep, write

from orchestrator.sweep import document

MEASURING_OPTIONS = ("--address", "--device")  # each takes a value
QUALITY_STUDIES = ("cogmem", "ternary-optimizers", "turboquant")
TRAINER_SCRIPT = """
    import sys, torch, transformers as t

    arguments = t.HfArgumentParser(t.TrainingArguments).parse_args_into_dataclasses()[0]
    config = t.LlamaConfig(hidden_size=256, intermediate_size=512, num_hidden_layers=2, vocab_size=256)
    examples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (1024, 64))]
    t.Trainer(t.LlamaForCausalLM(config), arguments, train_dataset=examples).train()
"""


def convert_to_prediction(command, *arguments):
    """Return the arguments that predict what this command runs."""
    kept, remaining = [], iter(arguments)
    for argument in remaining:
        if argument in MEASURING_OPTIONS:
            next(remaining)
        elif argument != "--dry-run":
            kept.append(argument)
    if command == "fit" and "--predict" not in kept:
        kept.append("--predict")
    return ("predict" if command == "run" else command, *kept)


def get_marks(command):
    is_quality_study = command[1].startswith(QUALITY_STUDIES)
    return [pytest.mark.skip(reason="it scores real weights, which a prediction lacks")] if is_quality_study else []


def collect_commands():
    pages_by_command = {}
    for page in PAGES:
        for arguments in read_commands(page):
            if arguments[0] in ("run", "predict", "fit", "plan"):
                pages_by_command.setdefault(convert_to_prediction(*arguments), page)
    return [
        pytest.param(page, command, id=" ".join(command)[:90], marks=get_marks(command))
        for command, page in pages_by_command.items()
    ]


def collect_sweep_files():
    blocks = [(page, text) for page in PAGES for _, text in read_blocks(page, "yaml")]
    return [pytest.param(text, id=page.name) for page, text in blocks if "task" in document.parse(text, page.name)]


def write_input_files(page, directory):
    """Write the files that the page defines, and those that it leaves to the reader."""
    shutil.copytree(ROOT / "examples", directory / "examples")
    shutil.copytree(ROOT / "examples/minigpt", directory, dirs_exist_ok=True)
    if page.name == "ranks.md":
        write("train.py", TRAINER_SCRIPT)
        shutil.copy(ROOT / "scripts/data/ranks/fsdp.yaml", directory)
    for _, text in read_blocks(page, "python"):
        if match := re.match(r"# (\w+\.py)\n", text):
            write(match[1], text)
    for name, text in re.findall(r"^cat > (\S+) <<'END'\n(.*?)^END", page.read_text(), re.MULTILINE | re.DOTALL):
        write(name, text)


def assert_every_trial_has_a_verdict(directory):
    [output_directory] = (directory / "results").iterdir()
    trials = rows("query", output_directory, "select status, error, warnings from trials")
    assert trials and [row for row in trials if row["status"] not in ("ok", "oom", "skipped")] == []
    assert [row for row in trials if re.search("rules do not know|has no rule", row["warnings"] or "")] == []


@pytest.mark.parametrize(("page", "command"), collect_commands())
def test_command_is_predicted(here, page, command):
    write_input_files(page, here)
    # A gate that is set for a measurement on a CPU may fail, with exit code 1.
    result = vramsweep(*command, code=None)
    assert result.returncode in (0, 1), result.stderr
    assert_every_trial_has_a_verdict(here)


@pytest.mark.parametrize("text", collect_sweep_files())
def test_sweep_file_is_predicted(here, text):
    vramsweep("predict", write("sweep.yaml", text))
    assert_every_trial_has_a_verdict(here)
