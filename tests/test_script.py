"""The script task: a user's script, unchanged."""

import json
import os
from pathlib import Path

import pytest
from support import invoke, rows, trial_of, vramsweep, write

EXAMPLE = Path(__file__).parents[1] / "examples" / "minigpt"


def test_a_training_script_is_swept_and_fitted(here):
    swept = rows("run", EXAMPLE / "sweep.yaml")
    assert [row["status"] for row in swept] == ["ok", "ok", "oom", "oom"]
    first = swept[0]
    assert first["step_s"] > 0 and first["other_weights_bytes"] == 4 * first["total_parameters"]
    assert first["optimizer_bytes"] == pytest.approx(2 * first["other_weights_bytes"], rel=0.01)
    assert not (EXAMPLE / "out").exists()
    (answer,) = rows("fit", EXAMPLE / "sweep.yaml", "block=32", "--largest", "batch_size")
    assert 4 < answer["largest"] == answer["first_oom"] - 1 < 256


def test_each_value_is_one_argument_and_no_shell_sees_it(here):
    write(
        "s/echo.py",
        "import json, os, sys, beside\nprint(json.dumps([os.getcwd(), os.listdir(sys.argv[-1]), sys.argv[1:]]))",
    )
    write("s/beside.py", "")
    odd = "a b; touch pwned $(id) {x}"
    outcome = trial_of(
        "script", script="s/echo.py", args="--name={name} '{n} of {seed}' {trial_dir}", name=odd, n=2, seed=2
    )
    cwd, listing, arguments = json.loads(outcome.log)
    assert (cwd, listing, arguments[:2]) == (str(here / "s"), [], [f"--name={odd}", "2 of 2"])
    assert not os.path.exists(arguments[2])
    assert json.loads(trial_of("script", script="s/echo.py", args=".", cwd=".").log)[0] == str(here)


@pytest.mark.parametrize(
    ("source", "status", "said"),
    [
        ("raise SystemExit(0)", "ok", None),
        ("raise SystemExit(3)", "crashed", "sys.exit(3)"),
        (
            "import argparse; argparse.ArgumentParser().parse_args(['--x'])",
            "crashed",
            "sys.exit(2) after printing: end.py: error: unrecognized arguments: --x",
        ),
        (
            "import click; click.command()(lambda: None)(['--x'])",
            "crashed",
            "sys.exit(2) after printing: Error: No such option",
        ),
        ("print('CUDA out of memory, giving up'); raise SystemExit(1)", "oom", "giving up"),
    ],
)
def test_how_a_script_ends(here, source, status, said):
    write("end.py", f"import torch; x = torch.empty(1000, dtype=torch.uint8); del x\n{source}")
    row = trial_of("script", script="end.py").columns
    assert row["status"] == status
    assert said in row["error"] if said else (row["peak_allocated_bytes"], row.get("step_s")) == (1000, None)


def test_a_script_is_stopped_after_its_steps_even_if_it_catches_exceptions(here):
    write(
        "loop.py",
        """
        import torch
        optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters())
        while True:
            print("step")
            try:
                optimizer.step()
            except Exception:
                pass
        """,
    )
    outcome = trial_of("script", script="loop.py", warmup=3, steps=4)
    assert (outcome.status, outcome.log.count(b"step"), len(outcome.series)) == ("ok", 7, 4)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["args=--batch {batch}", "batch=1", "rate=1,2"], "rate: args never uses it"),
        (["args={btach}", "batch=1"], "did you mean 'batch'?"),
    ],
)
def test_names_and_fields_must_match(here, words, said):
    write("s.py", "")
    result = invoke("run", "script", "script=s.py", *words)
    assert (result.exit_code, said in result.stderr) == (2, True), result.stderr


def test_a_printed_metric_is_not_taken_for_the_cause_of_an_exit(here):
    write("end.py", "print('validation error: 0.03'); raise SystemExit(3)")
    assert trial_of("script", script="end.py").columns["error"] == "the task called sys.exit(3)"


def test_a_long_error_keeps_both_ends_and_no_piece_of_a_secret(here, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "ZQ" * 20 + "Z")
    write("end.py", "import os; raise KeyError('start' + os.environ['MY_TOKEN'] * 2000 + 'cause')")
    vramsweep("run", "script", "script=end.py", code=1)
    error = rows("show", "results/script")[0]["error"]
    assert error.startswith("KeyError: 'start") and error.endswith("cause'") and len(error) < 3100
    assert "Z" not in error
