"""Sweep files and overrides, as people type them."""

import functools
import json
import shlex
from pathlib import Path

import pytest
from folders import folder_of, trial
from support import invoke, rows, start_reader, write

from orchestrator.errors import InputError
from orchestrator.sweep import load
from orchestrator.sweep.load import load_sweep
from orchestrator.sweep.overrides import read_overrides

TASKS = """
    import enum
    from pathlib import Path
    from typing import Annotated, Literal
    from annotated_types import Ge
    from orchestrator.params import Model, WeightsOf, When

    class Mode(enum.Enum):
        FAST = "fast"
        SLOW = "slow"

    def work(
        trial,
        batch_size: Annotated[int, Ge(1)] = 1,
        rate: float = 0.1,
        dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16",
        quantization: Literal["none", "int8", "nf4"] = "none",
        flag: bool = False,
        label: str = "a",
        layers: list[int] | None = None,
        data: Path | None = None,
        mode: Mode = Mode.FAST,
        rank: Annotated[int, When(mode="slow")] = 16,
        anything=None,
    ): ...

    def other(trial, size: int, batch_size: int = 1): ...
    def modelled(trial, model: Annotated[str, Model()], weights: Annotated[str | None, WeightsOf("model")] = None): ...
    def clashing(trial, status: int = 0): ...
    def no_trial(size: int): ...
"""


@pytest.fixture(autouse=True)
def tasks(here, monkeypatch):
    monkeypatch.setattr(load, "read_tasks", functools.partial(load.read_tasks, start_reader=start_reader))
    write("t.py", TASKS)


def points(text=None, *words, sweep="t.py:work", only=()):
    if text is not None:
        sweep = write("sweep.yaml", text if "task" in text else f"task: t.py:work\n{text}")
    return load_sweep(sweep, read_overrides(words), only=read_overrides(only)).points


def values(found, *names):
    return [tuple(point.params[name] for name in names) if names[1:] else point.params[names[0]] for point in found]


def test_cases_cross_the_grid_and_may_nest():
    found = points(
        """
        task: t.py:work
        params: {label: top}
        grid: {batch_size: [1, 2]}
        cases:
          - mode: slow
            grid: {rank: [4, 8]}
          - label: inner
            cases: [{flag: true}, {batch_size: 9}]
        exclude:
          - {rank: 8, batch_size: 2}
        """
    )
    assert values(found, "batch_size", "rank", "label", "flag") == [
        *[(1, 4, "top", False), (1, 8, "top", False), (2, 4, "top", False)],
        *[(1, None, "inner", True), (2, None, "inner", True), (9, None, "inner", False)],
    ]


def test_an_override_replaces_the_name_everywhere_and_only_filters():
    text = "grid: {batch_size: [1, 2]}\ncases: [{batch_size: 7, flag: yes}, {flag: no}]"
    assert values(points(text, "batch_size=3,4", only=["flag=true"]), "batch_size", "flag") == [(3, True), (4, True)]


def test_a_name_goes_to_the_tasks_that_take_it():
    found = points("params: {size: 3, flag: true, batch_size: 2}\ngrid: {task: [t.py:work, t.py:other]}")
    assert [point.given for point in found] == [{"flag": True, "batch_size": 2}, {"size": 3, "batch_size": 2}]


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("rate", "1e-4, 1, .5", [0.0001, 1.0, 0.5]),
        ("batch_size", "1, 1.0, 1e3, 2_000", [1, 1000, 2000]),
        ("batch_size", "4k, 1.5K, 1M, 4096, 08", [4096, 1536, 2**20, 8]),
        ("batch_size", "1..3, 8, 1023..1k", [1, 2, 3, 8, 1023, 1024]),
        ("layers", "[1k, 2]", [[1024, 2]]),
        ("repeat", "4k, 1..2", ["4k", "1..2"]),
        ("anything", "4k, 1..2, 1, 007", ["4k", "1..2", 1, "007"]),
        ("memory_limit", "4k", [4000]),
        ("dtype", "bf16, bfloat16, FP16, torch.float32", ["bfloat16", "float16", "float32"]),
        ("quantization", "4bit, 8-bit, None, no", ["nf4", "int8", "none"]),
        ("memory_limit", "24GB, 24 GiB, 1.5g, 8589934592, null", [24 * 10**9, 24 * 2**30, 15 * 10**8, 2**33, None]),
        ("flag", "True, no, ON", [True, False]),
        ("label", "no, 1.10, 007, 'a,b', é", ["no", "1.10", "007", "a,b", "é"]),
        ("layers", "3, [3], [1, 2]", [[3], [1, 2]]),
        ("card", "T4, rtx4090, 4090, A100_40GB", ["t4", "rtx-4090", "a100-40gb"]),
        ("anything", "1, 1.0, 1e-4, true, no, '1'", [1, 0.0001, True, "no", "1"]),
    ],
)
def test_spellings_mean_the_same_in_a_file_and_on_the_command_line(name, typed, meant):
    assert values(points(f"grid: {{{name}: [{typed}]}}"), name) == meant
    assert values(points(None, f"{name}={typed}"), name) == meant


def test_shorthand_is_said_aloud_and_works_wherever_a_value_does():
    write("s.yaml", "task: t.py:work\ngrid: {seed: 1..4, batch_size: [2k, 4k]}\nexclude: {seed: 2..3}")
    done = invoke("run", "s.yaml", "repeat=1..2", "--only", "batch_size=4k", "--dry-run", "--format", "json")
    assert [(row["seed"], row["batch_size"]) for row in json.loads(done.stdout)] == [(1, 4096), (4, 4096)]
    assert "batch_size: 4k is read as 4,096" in done.stderr and "repeat: 1..2 is passed on as text" in done.stderr
    said = invoke("fit", "t.py:work", "--largest", "batch_size", "--max", "8k", "--dry-run").stderr
    assert "max: 8k is read as 8,192" in said
    folder = folder_of(Path("o"), [trial({"n": n}) for n in (1, 2, 3, 4096)])
    for condition, found in {"n=2..3,4k": ["2", "3", "4096"], "n>=4k": ["4096"]}.items():
        assert invoke("show", folder, "--where", condition, "--columns", "n").stdout.split()[1:] == found


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("90", 90), ("5m", 300), ("1h30m", 5400), ("1.5 hours", 5400), ("500ms", 0.5), ("2d", 172800)],
)
def test_a_timeout_may_have_units(typed, seconds):
    assert load_sweep("t.py:work", options={"timeout": typed}).options.timeout == seconds
    assert load_sweep(write("s.yaml", f"task: t.py:work\ntimeout: {typed}")).options.timeout == seconds


def test_commas_in_a_scripts_command_line():
    words = ("run", "script", "script=t.py", "--dry-run", "--format", "json")
    refused = invoke(*words, "args=--betas 0.9,0.95 --n {n}", "n=1")
    assert refused.exit_code == 2
    advice = shlex.split(refused.stderr.rpartition("to keep it, write ")[2])
    assert [row["args"] for row in json.loads(invoke(*words, *advice, "n=1").stdout)] == ["--betas 0.9,0.95 --n {n}"]
    assert "to keep it" in invoke(*words, "args=--layers 1,2").stderr
    assert "to keep it" not in invoke(*words, "args=--small,--large").stderr
    assert "write 1024" in invoke(*words, "args={seq_len}", "seq_len=1,024").stderr


def test_a_scalar_stands_for_a_list_of_one():
    assert values(
        points("grid: {batch_size: 2}\nparams: {layers: 3}\nexclude: {flag: true}"), "batch_size", "layers"
    ) == [(2, [3])]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_files_in_odd_folders(here, encoding):
    folder = here / "mes données"
    write(folder / "tâche 1.py", TASKS)
    (folder / "s.yaml").write_bytes("task: tâche 1.py:work\r\nparams:\r\n  data: d é.txt\r\n".encode(encoding))
    (point,) = points(sweep=folder / "s.yaml")
    assert (point.params["data"], point.params["data"].path) == ("d é.txt", folder / "d é.txt")


def test_a_path_that_reads_like_the_default_is_still_relative_to_the_file(here):
    write("sub/t.py", "from pathlib import Path\ndef work(trial, data: Path = Path('d.txt'), n=1): ...")
    (goal,) = load_sweep(write("sub/s.yaml", "task: t.py:work\nparams: {data: d.txt}\nlargest: n")).goals
    assert goal.point.changed(n=2).arguments["data"].path == here / "sub/d.txt"


def test_null_params_an_unknown_home_and_waiting_without_a_cluster():
    plan = load_sweep(write("s.yaml", "task: t.py:work\nparams: null\nwait: true\nout: ~nobody-here/x"))
    assert (len(plan.points), plan.options.wait, plan.options.out.parent.name) == (1, False, "~nobody-here")


def test_a_sweep_file_is_never_overwritten_by_its_results():
    text = write("sweep.json", '{"task": "t.py:work"}').read_text()
    assert invoke("run", "sweep.json", "--out", ".").exit_code == 2
    assert Path("sweep.json").read_text() == text


def test_json_with_tabs_and_escapes():
    Path("s.json").write_text(
        json.dumps({"task": "t.py:work", "grid": {"label": ["😀", "null"], "rate": 1e-5}}, indent="\t")
    )
    assert values(points(sweep="s.json"), "label", "rate") == [("😀", 1e-5), ("null", 1e-5)]


def test_rows_print_in_an_ascii_locale():
    write("s.json", '{"task": "t.py:work", "params": {"label": "caf\\u00e9"}}')
    assert rows("run", "s.json", "--dry-run", env={"PYTHONIOENCODING": "ascii"})[0]["label"] == "café"


def test_anchors_and_merges():
    found = points("cases:\n- &base {flag: true, rate: 2}\n- {<<: *base, rate: 3}")
    assert values(found, "flag", "rate") == [(True, 2), (True, 3)]


def test_variables_add_up_through_the_levels():
    (point,) = points("params: {env: {A: 1, B: x}}\ncases: [{env: {B: y}}]", "env.C=true")
    assert point.params["env"] == {"A": "1", "B": "y", "C": "true"}


def test_a_model_under_the_home_folder(here, monkeypatch):
    monkeypatch.setenv("HOME", str(here))
    write("models/x/config.json", "{}")
    (point,) = points(None, "model=~/models/x", "weights=random", sweep="t.py:modelled")
    assert point.params["model"].checkpoint.folder == here / "models/x"
    assert point.given == {"model": "~/models/x"}  # random is the default where there are no weights


def test_an_id_survives_a_new_parameter_and_a_moved_folder(here):
    before = points("params: {batch_size: 2, data: d.txt}")[0].trial_id
    write("moved/t.py", TASKS.replace("anything=None,", "anything=None, newer: int = 3,"))
    moved = write("moved/s.yaml", "task: ./t.py:work\nparams: {data: ./d.txt, batch_size: 2.0, rate: 0.1}")
    assert points(sweep=moved)[0].trial_id == before


BOMB = "params:\n  a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"  a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 12)
)
HUGE = "grid:\n" + "".join(f"  {name}: {list(range(1, 200))}\n" for name in ("batch_size", "rate", "seed", "steps"))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("gird: {batch_size: [1]}", "sweep.yaml:2: gird: unknown key; did you mean 'grid'?"),
        (
            "grid:\n  batchsize: [1]",
            "sweep.yaml:3: grid.batchsize: t.py:work has no parameter 'batchsize'; did you mean",
        ),
        ("grid:\n  rate: [1]\n  rate: [2]", "sweep.yaml:4: 'rate' is given twice"),
        ("params: {rate: 1}\ngrid: {rate: [2]}", "is also set at sweep.yaml:2: params.rate"),
        ("grid: {dtype: [bf61]}", "grid.dtype: unknown value 'bf61'; choose from bfloat16, float16, float32"),
        ("params: {batch_size: 0}", "params.batch_size: '0' is out of range; it must be at least 1"),
        ("params: {batch_size: 1.5}", "'1.5' is not a whole number"),
        ("params: {batch_size: true}", "'true' is not a whole number"),
        ("params: {rate: nan}", "'nan' is not a number"),
        ("params: {batch_size: [1, 2]}", "list them under grid"),
        ("grid:\n  batch_size: 1,2", "write several values as [a, b]"),
        ("grid: {batch_size: [512, 1,024]}", "1,024 would be two; write 1024"),
        ("params: {layers: [1,024]}", "write 1024"),
        ("params: {batch_size: 1,024}", "the rest of a value with a comma"),
        ("params: {batch_size: 1..8}", "put it under grid"),
        ("grid:\n  batch_size: range(1, 9)", "under grid: [1..8]"),
        ("grid: {batch_size: 1..2000, seed: 1..2000}", "4,000,000 points"),
        ("params: {memory_limit: 24}", "did you mean 24GiB?"),
        ("params: {memory_limit: lots}", "'lots' is not a size"),
        ("exclude: [{batch: 1}]", "exclude[0].batch: t.py:work has no parameter 'batch'; did you mean 'batch_size'?"),
        ("exclude: [{batch_size: 1}]", "no point is left"),
        ("grid: {}", "grid: is empty"),
        ("grid: {rate: []}", "grid.rate: has no values"),
        ("cases: [lora]", "cases[0]: 'lora' is not a mapping"),
        ("timeout: -1", "sweep.yaml:2: timeout: '-1' is out of range"),
        ("name: ../up", "cannot name a folder"),
        ("grid:\n\trate: [1]", "sweep.yaml:3: not valid YAML"),
        ("name:\xa0x\nparams: {}", "no-break space"),
        ("params: !!python/object/apply:os.getcwd []", "means nothing here"),
        ("params: &a {anything: *a}", "has no finished &a"),
        ("params: {anything: " + "[" * 500 + "]" * 500 + "}", "nested deeper than the limit"),
        (BOMB, "with aliases counted as expanded"),
        (HUGE, "1,568,239,201 points, and the limit is 1,000,000"),
        ("# " + "x" * 10**7, "larger than the limit of 10 MB"),
        ("name: no task here", "names no task"),
        ("task: prefil", "sweep.yaml:1: task: 'prefil' is not a task; did you mean 'prefill'?"),
        ("task: t.py:wrok", "there is no function 'wrok'; did you mean 'work'?"),
        ("task: gone.py:work", "there is no file"),
        ("task: t.py:other", "needs a value for size"),
        ("task: t.py:clashing", "the parameter 'status' is a reserved column"),
        ("task: t.py:no_trial", "first parameter is the trial"),
        ("task: t.py:modelled\nparams: {model: ./gone}", "params.model: there is no folder"),
        ("task: t.py:modelled\nparams: {model: toy-lama}", "did you mean 'toy-llama'?"),
        ("task: t.py:modelled\nparams: {model: toy-llama, weights: pretrained}", "use weights=random"),
        ("largest: {name: label}", "'label' is not an integer parameter"),
        ("largest: {name: batch_size, min: 8, max: 4}", "max 4 is below min 8"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_input_is_refused_with_its_place_and_a_fix(here, text, said):
    write("sweep.yaml", text if text.startswith(("task", "name: no")) else f"task: t.py:work\n{text}")
    result = invoke("run", "sweep.yaml")
    assert (result.exit_code, result.stdout) == (2, "")
    assert said in result.stderr
    assert not (here / "results").exists()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["batch_size"], "is not name=value"),
        (["batch_size=1,"], "stray comma"),
        (["rate=1", "rate=2"], "is given twice"),
        (["batch_size=1,024"], "write 1024"),
        (["batch_size=1,000,000"], "write 1000000"),
        (["rate=0,001"], "write 0.001"),
        (["batch_size=8..1"], "write 1..8"),
        (["batch_size=1..9999999999"], "more than 1,000,000 values"),
        (["batch_size=1-8"], "write batch_size=1..8"),
        (["batch_size=range(1,9)"], "write batch_size=1..8"),
        (["anything=range(2, 9, 3)"], "write anything=2,5,8"),
        (["batch_size=[1,2,4]"], "write batch_size=1,2,4"),
        (["batch_size=(1, 2, 4)"], "write batch_size=1,2,4"),
        (["dtype=[bf16,fp16]"], "write dtype=bf16,fp16"),
        (["--batch-size", "4", "rate=1"], "is written batch_size=4"),
        (["--batch_size=1,2"], "is written batch_size=1,2"),
        (["--timeout", "soon"], "is not a time such as"),
        (["timeout=5"], "it is an option, --timeout"),
        (["--device", "cuda"], "no working GPU"),
        (["gpu_type=H100"], "'H100' was asked for, and this machine has no GPU"),
        (["--gpus", "2"], "has no usable GPUs"),
        (["--per-gpu", "0"], "--per-gpu: '0' is out of range"),
        (["--address", "ray://head:10001"], "cluster submit"),
        (["--out", "t.py/results"], "cannot be written"),
    ],
    ids=str,
)
def test_a_bad_command_line_is_refused(here, words, said):
    result = invoke("run", "t.py:work", *words)
    assert result.exit_code == 2
    assert said in result.stderr
    assert not (here / "results").exists()


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("import missing_thing", "ModuleNotFoundError: No module named 'missing_thing' at"),
        ("def f(:", "SyntaxError"),
        ("import os; os.abort()", "ended the process (SIGABRT)"),
        ("raise SystemExit(0)", "exits as it is imported"),
    ],
)
def test_a_module_that_cannot_be_imported(source, said):
    write("broken.py", source)
    with pytest.raises(InputError) as caught:
        points(sweep="broken.py:f")
    assert said in str(caught.value)


@pytest.mark.parametrize("word", ["env.HF_TOKEN=abcdefgh", "env.X=hf_" + "a" * 34, "env.DB_PASS=abcdefgh"])
def test_a_secret_is_refused_without_being_repeated(word):
    result = invoke("run", "t.py:work", word)
    assert result.exit_code == 2
    assert "pass_env" in result.stderr
    assert word.partition("=")[2] not in result.output


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("s.toml", 'task = "t.py:work"\n[grid]\nrate = [1, 2]', "s.toml: this is TOML"),
        ("s.toml", '# a comment\n\n[params]\nlabel = "a: b"', "s.toml: this is TOML"),
        ("s.json", '{\n  // the task\n  "task": "t.py:work"\n}', "s.json:2: JSON has no comments"),
        ("s.jsonc", '{"task": "t.py:work" /* the task */}', "s.jsonc:1: JSON has no comments"),
    ],
)
def test_an_unsupported_syntax_is_named(name, text, expected):
    with pytest.raises(InputError, match=expected):
        load_sweep(write(name, text))


def test_comment_markers_in_a_json_string_are_text():
    path = write("s.json", json.dumps({"task": "t.py:work", "params": {"label": 'a " // b /* c'}}))
    assert values(load_sweep(path).points, "label") == ['a " // b /* c']


def test_points_are_counted_before_any_is_built(monkeypatch):
    monkeypatch.setattr("orchestrator.sweep.points.PointMaker.make", lambda *_: pytest.fail("a point was built"))
    with pytest.raises(InputError, match="at least 1,999,998 points"):
        points("cases:\n" + "".join(f"- {{rate: {rate}, grid: {{batch_size: 1..999999}}}}\n" for rate in (0, 1)))


def test_names_that_only_resemble_secrets_pass():
    (point,) = points(None, "env.TOKENIZERS_PARALLELISM=false", "env.MAX_TOKENS=5", "env.HF_TOKEN_PATH=/x")
    assert len(point.params["env"]) == 3


def test_a_dry_run_lists_the_points_with_their_defaults(here):
    listed = json.loads(invoke("run", "t.py:work", "batch_size=1,2", "--dry-run", "--format", "json").stdout)
    assert [(row["batch_size"], row["rate"], row["rank"], row["steps"]) for row in listed] == [
        (1, 0.1, None, 5),
        (2, 0.1, None, 5),
    ]
    assert invoke("run", "t.py:work", "batch_size=1,2", "--dry-run").stdout.splitlines()[-3].split() == [
        "trial",
        "batch_size",
    ]
    assert not (here / "results").exists()
