"""A script receives each value of its `args` as it was typed."""

import json

import pytest
from one_process import run
from support import write

from orchestrator import digests
from orchestrator.executors.calls import call_of
from orchestrator.sweep.command_line import command_for
from orchestrator.sweep.load import load_sweep
from orchestrator.sweep.overrides import read_overrides


def load_points(*words, args="{x}", sweep="script"):
    write("s.py", "")
    return load_sweep(sweep, read_overrides(["script=s.py", f"args={args}", *words])).points


def get_texts(points, name="x"):
    return [point.arguments.get("_source_texts", {}).get(name, str(point.value(name))) for point in points]


def test_the_source_text_of_a_secret_is_hidden(here):
    [point] = load_points("db_password=00123456", args="--password {db_password}")
    assert "123456" not in repr([point.params, point.identity, point.arguments])
    assert call_of(point).arguments["db_password"] == "00123456"


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize(
    ("texts", "expected_column"),
    [
        ("20240101_1200,12e3456,3.10", ["20240101_1200", "12e3456", "3.10"]),
        ("20240101_1200", ["20240101_1200"]),
        ("1e-4,0.10,2_000,+3,.5", [0.0001, 0.1, 2000, 3, 0.5]),
        ("3.1,3.10", ["3.1", "3.10"]),
        ("1,1.0", ["1", "1.0"]),
        ("007,1.50,base", ["007", "1.50", "base"]),
        ("true,FALSE,null", [True, False, None]),
        ("[a, 1e-4, true]", [["a", 0.0001, True]]),
        ('{"a": null}', [{"a": None}]),
    ],
)
def test_text_is_preserved_and_numbers_stay_numeric(here, in_file, texts, expected_column):
    if in_file:
        points = load_points(sweep=str(write("sweep.yaml", f"task: script\ngrid:\n  x: [{texts}]")))
    else:
        points = load_points(f"x={texts}")
    assert ",".join(get_texts(points)) == texts
    assert repr([point.value("x") for point in points]) == repr(expected_column)


def test_a_value_that_round_trips_keeps_its_trial_id(here):
    points = load_points("x=8,0.5,True,3.1,3.10")
    expected = [["script", {"script": "s.py", "args": "{x}", "x": value}] for value in (8, 0.5, True, 3.1, "3.10")]
    assert [point.trial_id for point in points] == list(map(digests.of_value, expected))


def test_text_survives_a_search_and_the_printed_command(here):
    (point,) = load_points("x=1e-4", "n=1", args="{x} {n}")
    assert get_texts([point.changed(n=2)]) == ["1e-4"]
    assert "x=1e-4" in command_for(point)


def test_exclude_matches_a_label_by_its_text(here):
    sweep = write("sweep.yaml", "task: script\ngrid: {x: [3.1, 3.10]}\nexclude: [{x: 3.10}]")
    assert get_texts(load_points(sweep=str(sweep))) == ["3.1"]


def test_the_script_receives_the_text_and_the_column_is_numeric(here):
    write("s.py", "import json, sys\nprint(json.dumps(sys.argv[1:]))")
    words = [
        "args={lr} run_{lr:.5f} {flag} {seed} {repeat}",
        "lr=1e-4",
        "flag=true",
        "seed=007",
        "repeat=20240101_1200",
    ]
    (row,) = run("script", "script=s.py", *words).results.trials.to_dicts()
    received = json.loads((here / "out" / row["log"]).read_text().splitlines()[-1])
    assert received == ["1e-4", "run_0.00010", "true", "007", "20240101_1200"]
    assert (row["lr"], row["flag"], row["seed"]) == (0.0001, True, 7)


def test_a_row_is_reused_only_for_the_same_text(here):
    write("s.py", "")
    reused = [run("script", "script=s.py", "args={x}", f"x={text}").reused for text in ("1e0", "1e0", "1.0", "1")]
    assert reused == [0, 1, 0, 0]
