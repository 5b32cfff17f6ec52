import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from folders import GIB, folder_of, trial
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from support import invoke

from orchestrator.analysis import display
from orchestrator.cli import main
from orchestrator.present.terminal import folding


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rows = [
        trial(
            {"model": "an-organisation/a-model-with-a-long-name" * (1 + size % 2), "dtype": dtype, "batch_size": size}
            | {"checkpointing": size > 1, "env": {"MODE": dtype[0]}, "quantization": "none"},
            **{"peak_reserved_bytes": size * GIB, "step_s": size / 10, "tokens_per_s": 1e3 * size, "shared": size == 2}
            if size < 4
            else {"status": "oom"},
        )
        for dtype in ("bfloat16", "float32")
        for size in (4, 1, 2)
    ]
    return folder_of(tmp_path_factory.mktemp("show") / "demo", rows, summary="select * from trials")


def shown(folder, *flags):
    done = invoke("show", folder, *flags, "--columns", "dtype,batch_size", "--format", "json")
    assert done.exit_code == 0, done.output
    return " ".join(f"{row.pop('dtype')[0]}{row.pop('batch_size')}{row or ''}" for row in json.loads(done.stdout))


@pytest.mark.parametrize(
    ("conditions", "rows"),
    [
        (["dtype=bf16"], "b4 b1 b2"),
        (["batch_size=1,4", "dtype!=bfloat16"], "f4 f1"),
        (["reserved<2GiB"], "b1 f1"),
        (["peak_reserved_bytes <= 2GiB", "step_s>150ms"], "b2 f2"),
        (["step_s=null"], "b4 f4"),
        (["checkpointing=no", "env.MODE=f", "quantization=none"], "f1"),
        (["status=timeout"], ""),
    ],
)
def test_where(folder, conditions, rows):
    assert shown(folder, *(word for condition in conditions for word in ("--where", condition))) == rows


def test_sort_puts_nulls_last_both_ways(folder):
    assert shown(folder, "--sort", "step_s") == "b1 f1 b2 f2 b4 f4"
    assert shown(folder, "--sort", "-tokens/s,-dtype") == "f2 b2 f1 b1 f4 b4"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sort", "step_ss"], "did you mean 'step_s'?"),
        (["--columns", "dtype,nope"], "there is no column 'nope'"),
        (["--where", "dtype"], "is no condition"),
        (["--where", "dtype<3"], "takes only = and !="),
        (["--where", "batch_size=many"], "'many' is not a number"),
    ],
)
def test_a_bad_request_is_refused(folder, flags, message):
    done = invoke("show", folder, *flags)
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr


def test_a_summary_too_wide_for_the_screen_names_its_constant_parameters_once(here):
    rows = [trial({"model": "m" * 30, "text": "t" * 45, "n": n}, area=n * n) for n in (2, 3)]
    lines = invoke("show", folder_of(here / "demo", rows, summary="select model, text, n, area from trials")).stdout
    assert lines.split()[-8:] == ["model=" + "m" * 30, "text=" + "t" * 45, "n", "area", "2", "4", "3", "9"]


def test_times_taken_beside_another_program_get_a_note(here):
    cases = [(2 * GIB, False), (2**22, False), (9 * GIB, True)]
    rows = [trial({"n": held}, step_s=1.0, neighbour_bytes=held, shared=shared) for held, shared in cases]
    folder = folder_of(here / "demo", rows)
    invoke("report", folder, "-o", "r.md")
    for text in (invoke("show", folder).stdout, (here / "r.md").read_text()):
        assert "up to 2.00 GiB of the card during 1 of the timed trials" in text
    assert ["other programs" in invoke("show", folder, row["trial_id"]).stdout for row in rows] == [True, False, False]


def test_picked_columns_keep_their_marks(folder):
    lines = invoke("show", folder, "--where", "batch_size=2", "--columns", "dtype,tokens_per_s").stdout.splitlines()
    assert [line.split() for line in lines[:2]] == [["dtype", "tokens_per_s"], ["bfloat16", "~2,000"]]
    assert lines[3].startswith("~ the device was shared")


def test_wide_tables_fit_80_columns_and_lose_no_figure(folder):
    text = invoke("show", folder).stdout
    assert max(map(len, text.splitlines())) <= 80
    assert text.rpartition("[1] ")[2].count("22.00 GiB") == 6  # gpu_total_bytes, deep in the summary


_TEXT = st.text("ab_ /模型", max_size=120).map(lambda text: " ".join(text.split()))
_FIGURE = st.integers(0, 10**9).map(lambda number: f"{number} GiB")
_COLUMN = st.one_of(
    st.builds(folding.Column, _TEXT, st.lists(cells, min_size=2, max_size=2), st.just(cells is _FIGURE))
    for cells in (_TEXT, _FIGURE)
)


@settings(max_examples=25)
@given(st.lists(_COLUMN, min_size=1, max_size=20))
def test_folding_fits_and_keeps_every_character(columns):
    printed = {}
    for panel in folding.panels(columns, 80, keyed=False):
        for row, pieces in folding.lines(panel):
            assert cell_len((" " * folding.GAP).join(pieces)) <= 80
            for column, piece in zip(panel, pieces, strict=True):
                printed.setdefault((id(column), row), []).append(piece.strip())
    for column in columns:
        for row, cell in enumerate(column.cells):
            pieces = [piece for piece in printed[id(column), row] if piece]
            assert pieces == [cell] if column.numeric else "".join(pieces).replace(" ", "") == cell.replace(" ", "")


def completed(*words):
    from click.shell_completion import BashComplete

    items = BashComplete(main, {}, "vramsweep", "").get_completions(list(map(str, words[:-1])), words[-1])
    return [item.value if item.type == "plain" else item.type for item in items]


def test_completion_knows_tasks_columns_and_trials(folder, here):
    assert "prefill" in completed("run", "pre")
    assert completed("run", "sweeps/") == ["file"]
    assert completed("show", folder, "--sort", "dtype,-tok") == ["dtype,-tokens_per_s"]
    assert len(completed("show", folder, "")) == 6
    assert completed("show", "nowhere", "") == []


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_completion_works_in_bash():
    script = """
        eval "$(_VRAMSWEEP_COMPLETE=bash_source vramsweep)"
        COMP_WORDS=(vramsweep comp); COMP_CWORD=1; _vramsweep_completion vramsweep; echo "${COMPREPLY[@]}"
        COMP_WORDS=(vramsweep fit gener); COMP_CWORD=2; COMPREPLY=(); _vramsweep_completion vramsweep
        echo "${COMPREPLY[@]}"
    """
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert re.split(r"\s+", done.stdout.strip()) == ["compare", "generate"], done.stderr


def test_a_setting_is_shown_as_it_is_typed():
    shown = display.settings({"args": "--batch 4", "memory_limit": GIB, "dtype": "float16"})
    assert shown == "args='--batch 4' memory_limit=1.00GiB dtype=float16"
