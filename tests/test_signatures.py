"""The built-in tasks' signatures are read from their source, and users' by importing them."""

import subprocess
import sys

import pytest
from support import predicted_script, trial_of, write

from orchestrator.errors import InputError
from orchestrator.params import When
from orchestrator.signatures import importing, reader, type_hints
from orchestrator.sweep import locate

BUILT_IN = [ref for ref in locate.named_tasks().values() if ref.built_in]


def comparable(task):
    markers = {name: [vars(m) if isinstance(m, When) else m for m in p.markers] for name, p in task.params.items()}
    params = [vars(param) | {"markers": markers[name]} for name, param in task.params.items()]
    return task.doc, task.takes_any, params


@pytest.mark.parametrize("ref", BUILT_IN, ids=lambda ref: ref.name)
def test_the_source_gives_what_importing_gives(ref):
    imported = type_hints.describe(ref, importing.load_function(ref))
    assert comparable(reader.read_tasks([ref])[ref]) == comparable(imported)


def test_a_users_task_is_read_afresh_each_time(here):
    for name in ("before", "after"):
        write("t.py", f"def task(trial, {name}: int = 1): pass")
        (task,) = reader.read_tasks([locate.find_task("t.py:task", here, "test")]).values()
        assert name in task.params


needs_deferred_annotations = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs deferred annotations")


def read_task(directory, source):
    write("t.py", source)
    (task,) = reader.read_tasks([locate.find_task("t.py:task", directory, "test")]).values()
    return task


@pytest.mark.parametrize(
    "header", [pytest.param("", marks=needs_deferred_annotations), "from __future__ import annotations"]
)
def test_a_type_checking_import_does_not_affect_the_other_annotations(here, header):
    source = f"""
        {header}
        import functools
        from pathlib import Path
        from typing import TYPE_CHECKING, Annotated

        from annotated_types import Ge

        if TYPE_CHECKING:
            import numpy as np
            from vramsweep import Trial

        type Array = np.ndarray

        def decorate(function):
            return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

        @decorate
        def task(
            trial: Trial, size: Annotated[int, Ge(1)], path: Path, items: list[np.dtype] | None = None, array: Array = 1
        ) -> np.ndarray:
            return dict(path_type=type(path).__name__, total=size + array)
    """
    params = read_task(here, source).params
    assert [params[name].type.kind for name in ("size", "path", "items", "array")] == ["int", "path", "any", "any"]
    assert params["size"].type.bounds == (("ge", 1),)
    row = trial_of(f"{here}/t.py:task", size=2, path="t.py", array=3).columns
    assert (row["status"], row["path_type"], row["total"]) == ("ok", "PosixPath", 5)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def task(trial, size: '1 / 0' = 1): pass", "ZeroDivisionError: division by zero"),
        ("def __getattr__(name): raise KeyError(name)", r"KeyError: 'task' at .*t\.py:1"),
        (
            "import typing, vramsweep.params as p\ndef task(trial, n: typing.Annotated[int, p.Free(lambda: 1)]): pass",
            "Can't (pickle|get local)",
        ),
    ],
)
def test_an_unreadable_signature_reports_the_exception(here, source, message):
    with pytest.raises(InputError, match=f"its signature cannot be read: .*{message}"):
        read_task(here, source)


@needs_deferred_annotations
def test_the_arguments_of_a_forward_method_with_undefined_annotations_are_read():
    from orchestrator.tasks.images import arguments_of

    class Model:
        def forward(self, pixel_values: Undefined, cache: Undefined | None = None): ...  # noqa: F821

    assert arguments_of(Model()) == {"pixel_values", "cache"}


@needs_deferred_annotations
def test_a_triton_kernel_with_undefined_annotations_is_predicted(here):
    source = """
        import torch, triton, triton.language as tl

        @triton.jit
        def store(address: Undefined):
            tl.store(address, 1)

        @triton.jit
        def fill(target: Undefined):
            store(target)

        fill[(1,)](torch.empty(2**18, device="cuda"))
    """
    row = predicted_script(source).columns
    assert (row["status"], row["peak_allocated_bytes"]) == ("ok", 2**20), row["error"]


@pytest.mark.parametrize("task", ["train", "ternary-train"])
def test_a_slip_is_refused_with_no_second_process_and_no_slow_import(task):
    code = """if True:
        import atexit, subprocess, sys
        subprocess.Popen = None
        atexit.register(lambda: print([name for name in ("torch", "polars", "pyarrow", "ray") if name in sys.modules]))
        import orchestrator.__main__
    """
    done = subprocess.run([sys.executable, "-c", code, "run", task, "bach_size=2"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "[]\n") and "did you mean 'batch_size'" in done.stderr
