"""Describes what users can depend on in the installed vramsweep, through its command and its public names alone.

scripts/record-release stores these descriptions for a release, and test_released.py holds later code to them.
Lists are ordered and must stay as they are. Mappings may gain keys, so a set is written as a mapping to True.
"""

import inspect
import json
import re
import shutil
import typing
from importlib.metadata import entry_points
from pathlib import Path

import click
import yaml
from support import DATA, invoke, vramsweep, write

import orchestrator
import orchestrator.params

RELEASED = DATA / "released"
INPUTS = RELEASED / "inputs"
TABLES = ("trials", "stages", "series", "fits", "history")


def printed(*words):
    result = invoke(*words)
    assert result.exit_code == 0, result.output
    return result.stdout


def printed_rows(*words):
    return json.loads(printed(*words, "--format", "json"))


def commands():
    (script,) = entry_points(group="console_scripts", name="vramsweep")
    return dict(_commands(script.load(), "vramsweep"))


def _commands(command, path):
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    options = [p for p in command.params if isinstance(p, click.Option)]
    described = {
        "arguments": {str(place): _click_parameter(p) for place, p in enumerate(arguments)},
        "flags": {flag: _click_parameter(p) for p in options for flag in (*p.opts, *p.secondary_opts)},
        "required": sorted([p.opts[0] for p in options if p.required]) + ["argument" for p in arguments if p.required],
    }
    yield path, described
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{path} {name}")


def _click_parameter(parameter):
    info = parameter.to_info_dict()
    described = {key: info[key] for key in ("nargs", "multiple", "default")} | {"type": info["type"]["name"]}
    if choices := info["type"].get("choices"):
        described["choices"] = dict.fromkeys(choices, True)
    if stated := re.search(r"\[default: (.*?)\]", info.get("help") or ""):  # many are applied after parsing
        described["stated_default"] = stated[1]
    return described


def names():
    presets = printed("tasks").partition("Presets for model:")[2]
    return {
        "studies": {row["study"]: True for row in printed_rows("studies")},
        "presets": dict.fromkeys(presets.replace(",", " ").split(), True),
    }


def task_parameters(task):
    """The cards are the choices of the parameter `card`."""
    listed = printed_rows("tasks", task)
    return {
        "parameters": {
            row["name"]: {"takes": dict.fromkeys(row["type"].split(" | "), True), "default": _fixed(row["default"])}
            for row in listed
        },
        "required": sorted(row["name"] for row in listed if row["required"]),
    }


def _fixed(value):
    """As text, in which 1 is not true and a mapping cannot gain keys."""
    return json.dumps(value, sort_keys=True)


def sweep_files():
    """The text of the sweeps whose points are recorded."""
    return {name: (INPUTS / name).read_text() for name in ("keys.yaml", "points.yaml")}


def points(text, folder):
    """The id of each point of a sweep file, in order. A search has none."""
    shutil.copytree(INPUTS, folder, dirs_exist_ok=True)
    return [row["trial_id"] for row in printed_rows("run", write(folder / "sweep.yaml", text), "--dry-run")]


def study_points(folder):
    """The ids of all the studies' points. The studies become the cases of one sweep, which imports torch only once."""
    cases = []
    for row in printed_rows("studies"):
        text = printed("studies", row["study"])
        study = yaml.load(text, yaml.BaseLoader)
        cases.append({key: study[key] for key in ("task", "params", "grid", "cases", "largest") if key in study})
        for model in re.findall(r"model: ([\w.-]+/[\w.-]+)", text):  # a folder of its name stands in for the hub's
            write(folder / model / "config.json", '{"model_type": "llama", "vocab_size": 8}')
            write(folder / model / "model.safetensors", "")
    sweep = yaml.safe_dump({"cases": cases}).replace("'", "")  # values as they were typed
    listed = printed_rows("run", write(folder / "studies.yaml", sweep), "--dry-run")
    return {row["trial_id"]: row["task"] for row in listed if row["trial_id"]}


def install_own_tasks(folder):
    """Variables that put a copy of own_tasks.py on the path. Its rows name no file, so they can run anywhere."""
    write(folder / "site/own_tasks.py", (INPUTS / "own_tasks.py").read_text())
    return {"PYTHONPATH": str(folder / "site")}


def run_stored_sweep(folder, command="run", *words):
    shutil.copy(INPUTS / "stored.yaml", folder)
    device = ("--device", "cpu") if command == "run" else ()
    vramsweep(command, "stored.yaml", "--out", "results", *device, *words, cwd=folder, env=install_own_tasks(folder))
    return folder / "results"


def columns(results):
    return {
        table: {name: str(kind) for name, kind in orchestrator.load(results, table).schema.items()} for table in TABLES
    }


def attributes(results):
    """What a running task found on its Trial and its Timing."""
    saved = json.loads(next(Path(results).glob("files/*/attributes.json")).read_text())
    return {name: dict.fromkeys(found, True) for name, found in saved.items()}


def python_names():
    timing = typing.get_type_hints(orchestrator.Trial.measure)["return"]
    described = {
        module.__name__: {name: _python_object(getattr(module, name)) for name in module.__all__}
        for module in (orchestrator, orchestrator.params)
    }
    for name, kind in (("Trial", orchestrator.Trial), ("Timing", timing)):
        methods = inspect.getmembers(kind, inspect.isfunction)
        described[name] = {method: _signature(function) for method, function in methods if method[0] != "_"}
    return described


def _python_object(thing):
    if thing is orchestrator.Trial:  # users never make one
        return {}
    if isinstance(thing, type) and issubclass(thing, BaseException):
        return {"bases": {base.__name__: True for base in thing.__mro__ if base.__module__ == "builtins"}}
    return _signature(thing)


def _signature(function):
    described, required = {}, []
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            described["*" if p.kind == p.VAR_POSITIONAL else "**"] = {}
            continue
        described[p.name] = {"by_name": p.kind != p.POSITIONAL_ONLY}
        if p.kind != p.KEYWORD_ONLY:
            described[p.name]["place"] = place
        if p.default is p.empty:
            required.append(p.name)
        else:
            described[p.name]["default"] = repr(p.default)
    return {"parameters": described, "required": required}


def broken(released, now, path=""):
    """What `now` has lost of a release's description, or changed in it."""
    if not (isinstance(released, dict) and isinstance(now, dict)):
        return [] if released == now else [f"{path}: was {released!r}, is {now!r}"]
    found = []
    for key, value in released.items():
        found += broken(value, now[key], f"{path}/{key}") if key in now else [f"{path}/{key}: is gone"]
    return found
