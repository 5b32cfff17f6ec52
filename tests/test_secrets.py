"""Secrets reach the trial, and no stored file. Every secret here is a dummy value."""

import json
import pickle
import shlex
import urllib.parse
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from one_process import run, search
from support import invoke, write

from orchestrator import digests
from orchestrator.commands.job_bundle import bundle
from orchestrator.errors import InputError
from orchestrator.executors.calls import call_of
from orchestrator.isolation import exit_status
from orchestrator.isolation.streams import Log
from orchestrator.redaction import Redactor, list_environment_secrets
from orchestrator.results import parts
from orchestrator.schedule.rows import call_in
from orchestrator.sweep.load import load_sweep

SECRET = "dummy-ZQZQ-1234"
ENCODERS = [str, repr, ascii, json.dumps, lambda text: json.dumps(text, ensure_ascii=False)]


def find_leaks(directory, marker="ZQZQ"):
    """Return the files that contain `marker`. Tables and parts may be compressed, so they are decoded."""
    readers = {".parquet": pl.read_parquet, ".arrow": pl.read_ipc}
    return [
        path
        for path in Path(directory).rglob("*")
        if path.is_file()
        and marker in str(readers[path.suffix](path).rows() if path.suffix in readers else path.read_bytes())
    ]


def load_script_points(grid, **keys):
    write("s.py", "")
    return load_sweep({"task": "script", "params": {"script": "s.py"}, "grid": grid, **keys}).points


@given(
    st.text("\\\"'\n\r\t é😀{}%", max_size=4),
    st.text("\\\"'", max_size=2),
    st.lists(st.sampled_from(ENCODERS), max_size=3),
)
def test_an_escaped_secret_is_redacted(special_characters, context, encoders):
    secret = f"ZQ{special_characters}QZQZ"
    text = f"before {context} {secret} after"
    for encode in encoders:
        text = encode(text)
    for redacted in (Redactor([secret])(text), Redactor([secret])(text.encode()).decode()):
        assert "ZQ" not in redacted and "before" in redacted and "[hidden] after" in redacted


@pytest.mark.parametrize("encode", [shlex.quote, urllib.parse.quote_plus, lambda text: text.replace("\n", "\r\n  ")])
def test_a_quoted_or_indented_secret_is_redacted(encode):
    secret = "dummy'ZQ/ +1\ndummy-ZQ-2"
    assert "ZQ" not in Redactor([secret])(encode(secret))


@pytest.mark.parametrize(
    "name",
    ["PGPASSWORD", "DB_PASS", "KAGGLE_KEY", "WANDB_KEY", "GITHUB_PAT", "MYSQL_PWD", "ACME_KEY", "OPENAI_API_KEY_2"],
)
def test_a_variable_is_recognised_by_its_name(name):
    assert list_environment_secrets({}, {name: SECRET}) == [SECRET]


def test_other_variables_are_not_secrets():
    names = ["PWD", "OLDPWD", "PATH", "HF_TOKEN_PATH", "EOS_TOKEN", "CACHE_KEY", "SSH_AUTH_SOCK", "BYPASS", "MONKEY"]
    assert list_environment_secrets({}, dict.fromkeys(names, SECRET)) == []


def test_the_password_of_a_url_is_redacted():
    url = "redis://:dummy@ZQ@host:6379/0"
    assert Redactor()(url) == "redis://[hidden]@host:6379/0"
    assert Redactor(list_environment_secrets({}, {"BROKER": url}))("login dummy@ZQ") == "login [hidden]"


@pytest.mark.parametrize("padding", range(0, len(SECRET), 4))
def test_truncating_a_log_never_splits_a_secret(padding):
    redact = Redactor([SECRET])
    log = Log(redact)
    log.feed(SECRET.encode() * 50_000 + b"." * padding)
    assert set(redact(log.text()).splitlines()[-1].replace(b"[hidden]", b"")) <= set(b".")


def test_an_oom_from_a_log_is_not_shortened_before_redaction():
    line = "CUDA out of memory " + SECRET * 5_000
    assert exit_status.of_log(line.encode(), None).error == line


@pytest.mark.parametrize(
    "grid",
    [
        {"args": [f"--wandb_key {SECRET} --lr 1"]},
        {"args": [f"--verbose --api-key={SECRET}"]},
        {"args": [f"--password 'ZQZQ {SECRET}'"]},
        {"args": [f"logger.token={SECRET}"]},
        {"args": [f"--url https://example.org/?token={SECRET}&n={{n}}"], "n": [1]},
        {"args": [f"--broker redis://:{SECRET}@host"]},
        {"args": ["--x hf_" + "ZQZQ" * 9]},
        {"args": ["--wandb_key {value}"], "value": [SECRET]},
        {"args": ["--password {value}"], "value": [f"{SECRET}\\'\n"]},
        {"args": ["--x {wandb_api_key}"], "wandb_api_key": [SECRET]},
        {"args": ["--x {config}"], "config": [{"logger": {"apiKey": SECRET}}]},
        {"args": ["--x {config}"], "config": [json.dumps({"api_key": SECRET})]},
        {"args": ["--x {words}"], "words": [["--token", SECRET]]},
    ],
    ids=str,
)
def test_a_secret_parameter_is_hidden_from_all_but_the_call(here, grid):
    (point,) = pickle.loads(pickle.dumps(load_script_points(grid)))
    assert "ZQZQ" not in json.dumps(point.params)
    assert {name: call_of(point).arguments[name] for name in grid} == {name: v[0] for name, v in grid.items()}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("eos_token", "<|endoftext|>"),
        ("pad_token", "end-of-text-1"),
        ("eos_token_id", 151643),
        ("think_token", "<think>"),
        ("sort_key", "length-2"),
        ("feature_key", "input_ids"),
        ("credentials", "service-account.json"),
        ("use_auth_token", True),
        ("tokenizer", "gpt2-large"),
    ],
)
def test_other_parameters_keep_their_values_and_trial_ids(here, name, value):
    given_params = {"args": f"--{name} {{{name}}} --{name} {value}", name: value}
    (point,) = load_script_points({key: [each] for key, each in given_params.items()})
    assert point.trial_id == digests.of_value(["script", given_params | {"script": "s.py"}])


def test_points_that_differ_only_in_a_secret_stay_distinct(here):
    grid = {"args": ["{password}"], "password": [f"{SECRET}a", f"{SECRET}b", 12345678]}
    points = load_script_points(grid)
    assert [point.value("password") for point in points] == ["[hidden]", "[hidden-2]", "[hidden-3]"]
    assert [call_of(point).arguments["password"] for point in points] == grid["password"]
    remaining = load_script_points(grid, exclude=[{"password": f"{SECRET}b"}])
    assert [call_of(point).arguments["password"] for point in remaining] == [f"{SECRET}a", 12345678]


def test_an_input_error_does_not_repeat_a_secret(here):
    with pytest.raises(InputError, match=r"--api_key \[hidden\]"):
        load_script_points({"args": [f"--api_key {SECRET} {{"]})


def test_a_cluster_job_with_a_secret_parameter_is_refused(here):
    write("s.py", "")
    with pytest.raises(InputError, match="args: contains a secret"):
        bundle("script", ("script=s.py", f"args=--api_key {SECRET}"), {})


def test_no_stored_file_contains_a_secret(here, monkeypatch):
    variables = {"PGPASSWORD": "dummy-ZQZQ", "DB_PASSWORD": "d\\ZQZQ", "API_TOKEN": 'd"ZQZQ', "SSH_KEY": "a\nZQZQ\nb"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    source = f"""
        import os, pathlib
        def task(trial, wandb_api_key: str, data: pathlib.Path, n: int = 1, password: str = "default-ZQZQ"):
            assert wandb_api_key.startswith({SECRET!r}) and data.read_text() == "data"
            values = [wandb_api_key, password, *(os.environ[name] for name in {list(variables)})]
            trial.save("values.json", values)
            trial.warn(repr(values))
            print(values, *values)
            if n == 3:
                raise RuntimeError(values)
            return {{"length": len(wandb_api_key), "text": str(values)}}
    """
    write("t.py", source)
    write("dummy-ZQZQ/data.txt", "data")
    sweep = {"task": "t.py:task", "description": f"uses {SECRET}", "params": {"data": "dummy-ZQZQ/data.txt"}}
    run(sweep, f"wandb_api_key={SECRET}", largest=search(max=1))
    result = run(sweep, f"wandb_api_key={SECRET}", "n=1,3")
    assert result.reused == 1
    assert result.results.trials.select("status", "length").rows() == [("ok", len(SECRET)), ("error", None)]
    assert invoke("report", "out", "-o", "out/report.md").exit_code == 0
    assert find_leaks("out") == []

    stored_row = parts.read_all(Path("out/parts"))[0].row(0, named=True)
    with pytest.raises(InputError, match="export WANDB_API_KEY, PASSWORD"):
        call_in(stored_row)
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_API_KEY", SECRET)
        patch.setenv("PASSWORD", "default-ZQZQ")
        call = call_in(stored_row)
    assert (call.arguments["wandb_api_key"], call.assets["data"].name) == (SECRET, str(here / "dummy-ZQZQ/data.txt"))

    changed = run(sweep, f"wandb_api_key={SECRET}5")
    assert (changed.reused, changed.results.trials["length"].to_list()) == (0, [len(SECRET) + 1])
