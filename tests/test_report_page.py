"""The report in a real Chromium."""

import itertools
import json
import math
import random
import re
import shutil
import xml.etree.ElementTree as ET
from pathlib import Path

import polars as pl
import pytest
from browser import BROWSER, DRIVER, chromium, emulate, tap, visit
from folders import GIB, GRID, MARKUP, MIB, folder_of, results_of, training, trial
from support import DATA, invoke, vramsweep, wait_for, write

from orchestrator.analysis import selection
from orchestrator.errors import InputError
from orchestrator.present.report import packing
from orchestrator.present.report.memory_charts import PART_COLOURS
from orchestrator.protocol.allocations import Kind, kind_label
from orchestrator.protocol.columns import BREAKDOWN
from orchestrator.results.folder import read_folder

ODD_NAME = "a\"b\\c.d[0]'<i>_per_s"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (BROWSER and DRIVER):
        pytest.skip("needs chromium and chromedriver on PATH")
    with chromium(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def page(browser, tmp_path):
    def show(rows=None, narrow=False, dark=False, **manifest):
        """Without rows, the test has made the folder `demo` itself."""
        if rows is not None:
            folder_of(tmp_path / "demo", rows, **manifest)
        assert invoke("report", tmp_path / "demo").exit_code == 0
        browser.get("about:blank")
        emulate(browser, narrow, dark)
        visit(browser, tmp_path / "demo/report.html")
        return browser

    yield show
    # The tab that the browser opens with may complain too.
    assert [entry for entry in browser.get_log("browser") if not entry["message"].startswith("chrome://")] == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def texts(browser, selector):
    script = "return Array.from(document.querySelectorAll(arguments[0]), element => element.textContent)"
    return browser.execute_script(script, selector)


def column(browser, header):
    return texts(browser, f".trials td:nth-child({texts(browser, '.trials th').index(header) + 1})")


def marks_drawn(browser):
    return browser.execute_script(
        "return Array.from(document.querySelectorAll('figure'), f => f.querySelectorAll('.role-mark path').length)"
    )


def test_charts_draw_and_the_table_sorts_and_filters(page):
    browser = page(GRID)
    assert len(marks_drawn(browser)) == 6
    assert min(marks_drawn(browser)) >= 5
    assert "OOM" in texts(browser, "figure svg text")
    assert texts(browser, "figure:first-child .vega-actions a") == ["Save as SVG", "Save as PNG"]
    header = browser.find_element("xpath", "//th/button[text()='allocated']")
    header.click()
    ascending = ["2.50 GiB", "3.00 GiB", "4.00 GiB", "6.00 GiB", "10.00 GiB"]
    assert column(browser, "allocated") == [*ascending, "-"]
    header.click()
    assert column(browser, "allocated") == [*ascending[::-1], "-"]
    browser.find_element("css selector", ".trials input").send_keys("batch_size=1 TRUE")
    assert column(browser, "allocated") == ["2.50 GiB"]


def test_users_text_stays_text(page):
    rows = [
        trial(
            {"label": label, "n": n, "tags": [label], "shared": n},
            series=[(label, 0, 1.0), (label, 1, math.inf), (label, 2, 2.0)],
            task=MARKUP,
            peak_allocated_bytes=n * MIB,
            **{ODD_NAME: n + 0.5, "odd": math.nan},
        )
        for label in (MARKUP, "<!--<script>", "{{7*7}} 'x\" \\")
        for n in (1, 2)
    ]
    rows.append(trial({"label": "x", "n": 1}, task=MARKUP, status="error", error=f"{MARKUP}bold"))
    browser = page(rows, name=MARKUP, description=MARKUP, summary=f"select '{MARKUP}' as \"{MARKUP}\" from trials")
    assert texts(browser, "h1") == [MARKUP]
    assert column(browser, "label")[:3] == [MARKUP, MARKUP, "<!--<script>"]
    assert f"{MARKUP}bold" in texts(browser, "pre")
    assert any(MARKUP in text for text in texts(browser, "figure svg text"))
    assert min(marks_drawn(browser)) > 0
    cell = browser.find_element("css selector", "figure .role-mark path")
    browser.execute_script("arguments[0].dispatchEvent(new PointerEvent('pointerover', {bubbles: true}))", cell)
    browser.execute_script("arguments[0].dispatchEvent(new PointerEvent('pointermove', {bubbles: true}))", cell)
    assert MARKUP in texts(browser, "#vg-tooltip-element")[0]
    assert texts(browser, "b, i") == []


def test_a_sweep_where_everything_failed(page):
    browser = page([trial({"n": n}, status="error", error="KeyError: 'w'\nmore", stage="load") for n in range(3)])
    assert texts(browser, ".answer strong") == ["0 of 3 settings ran to the end"]
    assert "KeyError: 'w' (in the stage load)" in texts(browser, "summary")


def test_a_menu_switches_between_the_parts_of_a_chart(page):
    sizes = itertools.product(range(1, 41), range(1, 4))
    browser = page([trial({"width": w, "depth": d}, peak_allocated_bytes=w * d * MIB) for w, d in sizes])
    assert "120.0 MiB" not in texts(browser, "figure:first-child svg text")
    browser.find_element("css selector", "figure select option:last-child").click()
    wait_for(lambda: "120.0 MiB" in texts(browser, "figure:first-child svg text"), 10)


def filtered(browser, text):
    """The trials that the table shows under this filter, or None if it refuses it."""
    script = """
        const input = document.querySelector('.trials input');
        input.value = arguments[0];
        input.dispatchEvent(new Event('input'));
        if (document.querySelector('output.refused')) return null;
        return Array.from(document.querySelectorAll('.trials td:first-child'), cell => cell.textContent).sort();
    """
    return browser.execute_script(script, text)


CONDITIONS = [
    *("status=ok", "status!=ok", "status=oom,error", "status==OK", "status=timeout", "source=predicted"),
    *("dtype=bf16", "dtype=fp32,bfloat16", "dtype!=torch.float32", "card=null", "card=4090", "card!=null"),
    *("batch_size=1,4", "batch_size=2..4", "batch-size>1", "seq_len=1k", "seq_len>=2k", "seq_len<1.5e3"),
    *("reserved<2GiB", "peak_reserved_bytes <= 2GiB", "reserved>2.1 GB", "reserved=1024MiB", "reserved!=1G"),
    *("step_s<250ms", "step=0.1", "step=100ms", "step_s<1m30s", "step_s=null", "tokens/s>=2000", "loss<inf", "loss>0"),
    *("checkpointing=no", "checkpointing=1", "close=true", "close>0", "env.MODE=f", "env.NONE=null", "config.depth>2"),
    *("config.depth=1,2", "targets=[q,v]", "targets=q", "gpu=NVIDIA L4", "gpu_name='NVIDIA L4'", "note='a, b'"),
    *("quantization=off", "signal=null", "exit_code>0", "node=worker-1"),
    *(
        "nope=1",
        "dtype<3",
        "batch_size=many",
        "reserved<lots",
        "checkpointing=perhaps",
        "batch_size=4..2",
        "seq_len=1,024",
    ),
]


def test_the_filter_takes_what_show_takes(page, tmp_path):
    rows = [
        trial(
            {
                "dtype": dtype,
                "batch_size": size,
                "seq_len": 1024 * size,
                "checkpointing": size > 1,
                "quantization": "none",
            }
            | {"env": {"MODE": dtype[0]}, "config": {"depth": size}, "targets": ["q", "v"][:size]}
            | {"note": "a, b" if size == 2 else "a", "card": "rtx-4090" if size == 2 else None},
            **{"peak_reserved_bytes": size * GIB, "step_s": size / 10, "tokens_per_s": 1e3 * size, "close": size == 2}
            | {"loss": math.nan if size == 1 else 0.5}
            | ({"source": "predicted", "gpu_name": "rtx-4090"} if size == 2 else {})
            if size < 4
            else {"status": "oom"},
        )
        for dtype in ("bfloat16", "float32")
        for size in (4, 1, 2)
    ]
    browser = page(rows)
    trials = read_folder(tmp_path / "demo").trials

    def by_show(*conditions):
        try:
            kept = trials.filter(*(selection.where(trials, condition)[1] for condition in conditions))
        except InputError:
            return None
        return sorted(kept["trial_id"].str.head(8))

    conditions = [*CONDITIONS, f"trial={rows[0]['trial_id'][:5]}"]
    assert {c: filtered(browser, c) for c in conditions} == {c: by_show(c) for c in conditions}
    assert sum(by_show(condition) is None for condition in conditions) == 7
    both = by_show("dtype=bf16", "reserved<2GiB")
    assert len(both) == 1 and filtered(browser, "--where dtype=bf16 --where 'reserved<2GiB'") == both
    assert filtered(browser, "gpu=NVIDIA L4 bfloat status=ok") == both
    filtered(browser, "status=ok")
    assert sorted(column(browser, "status")) == ["ok", "ok", "ok+", "ok+"]
    filtered(browser, "nope=1")
    assert texts(browser, "output") == ["there is no column 'nope'"]


@pytest.mark.parametrize("way", ["mouse", "touch", "keyboard"])
def test_an_error_opens_whole(page, way):
    error = "RuntimeError: " + "some words " * 100 + "\nTried to allocate 3221225472 bytes with 1073741824 allocated"
    browser = page([training(1, False), training(2, False, status="error", error=error)], narrow=way == "touch")
    places = browser.find_elements("css selector", "td details")
    assert len(places) == 2  # among the failures, and among the trials
    for details in places:
        summary, whole = (details.find_element("tag name", name) for name in ("summary", "pre"))
        assert not whole.is_displayed()
        if way == "mouse":
            summary.click()
        elif way == "touch":
            tap(browser, summary)
        else:
            summary.send_keys("\n")
        wait_for(whole.is_displayed, 10)
        assert whole.text.count("some words") == 100 and whole.text.endswith(
            "allocate 3.00 GiB with 1.00 GiB allocated"
        )


def boxes(browser, selector):
    script = """return Array.from(document.querySelectorAll(arguments[0]), element =>
        ({...element.getBoundingClientRect().toJSON(), text: element.textContent, d: element.getAttribute('d')}))"""
    return browser.execute_script(script, selector)


def test_curves_have_gaps_and_a_diverged_run_flattens_no_other(page):
    def run(lr, value):
        return trial({"lr": lr}, series=[("loss", step, value(step)) for step in range(40)])

    browser = page(
        [
            run(0.1, lambda step: 3 - step / 20),
            run(0.2, lambda step: {10: math.nan, 20: math.inf}.get(step, 3 - step / 25)),
            run(0.3, lambda step: 3 * 5.0**step),
            run(0.4, lambda step: math.nan),
        ]
    )
    steady, broken, *_ = boxes(browser, "[data-name$=loss] .mark-line path")
    assert steady["height"] > 150 and (steady["d"].count("M"), broken["d"].count("M")) == (1, 3)
    (note,) = texts(browser, "[data-name$=loss] figcaption")
    assert "NaN or infinite: lr=0.2 at 2 steps from 10 on; lr=0.4 at 40 steps from 0 on" in note
    assert "Off the scale: lr=0.3 reaches 5.457e+27" in note
    assert 200 < boxes(browser, "[data-name$=loss-in-full] .mark-line path")[2]["height"] < 260


@pytest.mark.parametrize("narrow", [False, True], ids=["wide", "narrow"])
def test_a_total_stands_at_its_bar_and_before_the_limit(page, narrow):
    sizes = (1, 11, 12.5, 13.9)
    browser = page([trial({"n": n}, peak_allocated_bytes=int(n * GIB), cap_bytes=14 * GIB) for n in sizes], narrow)
    totals = boxes(browser, "[data-name$=breakdown] .mark-text.role-mark text")
    bars = boxes(browser, "[data-name$=breakdown] .role-mark.layer_0_marks path")
    limits = boxes(browser, "[data-name$=breakdown] .role-mark.layer_1_marks path")
    assert [total["text"] for total in totals] == [f"{n:.2f} GiB" for n in sizes]
    for total, bar, limit in zip(totals, bars, limits, strict=True):
        assert total["right"] < limit["left"] and bar["top"] < total["top"] + total["height"] / 2 < bar["bottom"]
        assert min(abs(total[side] - bar["right"]) for side in ("left", "right")) < 10


def test_the_total_of_a_short_bar_stays_in_the_chart(page):
    rows = [trial({"n": n}, peak_allocated_bytes=n * GIB, cap_bytes=cap * GIB) for n, cap in ((9, 16), (70, 80))]
    browser = page(rows, narrow=True)
    total, bar, limit = (
        boxes(browser, f"[data-name$=breakdown] .role-mark{selector}")[0]
        for selector in (".mark-text text", ".layer_0_marks path", ".layer_1_marks path")
    )
    assert bar["left"] <= total["left"] < bar["right"] and total["right"] < limit["left"]


def test_a_line_between_distant_sizes_does_not_cross_a_heavier_one(page):
    sizes = {"lean": (1, 100), "heavy": (1, 2, 4, 10, 50)}
    rows = [
        trial({"kind": kind, "batch_size": n}, peak_allocated_bytes=n * weight * GIB)
        for weight, kind in enumerate(sizes, 1)
        for n in sizes[kind]
    ]
    lines = boxes(page(rows), "[data-name$=memory-batch_size] .mark-line path")
    lean, heavy = ([tuple(map(float, at.split(","))) for at in line["d"][1:].split("L")] for line in lines)
    (left, low), (right, high) = lean
    assert all(y < low + (high - low) * (x - left) / (right - left) for x, y in heavy)  # y runs down the page


def test_a_short_label_stands_just_above_its_bar(page):
    notes = ("short", "a label so long that it has to be broken over three lines on the screen of a small telephone")
    browser = page([trial({"note": note}, peak_allocated_bytes=GIB) for note in notes], narrow=True)
    labels = [box for box in boxes(browser, "[data-name$=breakdown] .role-axis-label text") if "note=" in box["text"]]
    bars = boxes(browser, "[data-name$=breakdown] .role-mark.layer_0_marks path")
    assert len(bars) == 2 and all(
        0 <= bar["top"] - label["bottom"] < 10 for label, bar in zip(labels, bars, strict=True)
    )


def test_a_saved_chart_explains_itself(page, tmp_path):
    browser = page([training(n, False, params={"model": "tiny"}, warnings="paged state is left out") for n in (1, 4)])
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    figure = browser.find_element("css selector", "[data-name$=breakdown]")
    figure.find_element("tag name", "summary").click()
    wait_for(lambda: figure.find_elements("link text", "Save as SVG"))  # the menu fades in
    link = figure.find_element("link text", "Save as SVG")
    browser.execute_script("arguments[0].dispatchEvent(new MouseEvent('mousedown'))", link)
    wait_for(lambda: link.get_attribute("href").startswith("blob:") and "model=tiny" not in figure.text, 30)
    browser.execute_script("arguments[0].click()", link)
    by_menu = wait_for(lambda: next(tmp_path.glob("*.svg"), None), 30)
    written = invoke("report", tmp_path / "demo", "--charts", "svg").stdout.split()
    for file in (by_menu, next(name for name in written if "breakdown" in name)):
        said = " ".join(ET.parse(file).getroot().itertext())
        facts = ("task=train", "model=tiny", "card=t4", "measured on NVIDIA L4", "limit, 14.00 GiB", "Paged state")
        assert [fact for fact in facts if fact not in said] == []


def test_a_measurement_stands_against_a_prediction(page):
    guess = {"source": "predicted", "emulated": False, "status": "ok", "peak_allocated_bytes": 9 * GIB}
    warning = "a real t4 has no bfloat16; use float16"
    rows = [training(size, False, warnings=warning, **figures) for size in (4, 16) for figures in ({}, guess)]
    browser = page(rows)
    assert texts(browser, ".scope") == ["measured", "predicted"]
    largest = [box for box in texts(browser, ".answer") if "The largest" in box]
    assert all("batch_size=4" in box and "has no bfloat16" in box for box in largest) and len(largest) == 2
    assert "1 verdict differs" in texts(browser, ".answer strong") and "(fits)" in texts(browser, "figure svg text")
    assert [text for text in texts(browser, ".answer strong") if "tokens/s" in text] == [
        "1,400 tokens/s",
        "≈1,400 tokens/s",
    ]


def test_each_rank_is_listed(page):
    ranks = [{"rank": n, "status": "ok", "peak_allocated_bytes": (n + 1) * GIB} for n in (0, 1)]
    browser = page([trial({"world_size": 2}, ranks=ranks, peak_allocated_bytes=2 * GIB)])
    cells = browser.find_elements("xpath", "//section[h2='Ranks']//td")
    assert [cell.text for cell in cells if "GiB" in cell.text] == ["1.00 GiB", "2.00 GiB"]
    assert any("the rank which needs most" in notice for notice in texts(browser, ".notice"))


def reference_points():
    """What plain PyTorch measured on an H100, as stored rows."""
    lines = (Path(__file__).parents[1] / "scripts/data/h100.jsonl").read_text().splitlines()
    defaults = {"attention": "sdpa", "dtype": "bfloat16", "quantization": "none", "checkpointing": False}
    points = [defaults | point | {"cap_bytes": point.get("memory_limit")} for point in map(json.loads, lines)]
    points = [{name: value for name, value in point.items() if name != "predicted"} for point in points]
    ours = {"task", "status", "cap_bytes", "weights_bytes", "peak_allocated_bytes", "peak_reserved_bytes"}
    card = {"gpu_name": "NVIDIA H100 80GB HBM3", "gpu_total_bytes": 81_079 * MIB}
    return [trial({k: p[k] for k in p if k not in ours}, **card | {k: p[k] for k in ours & p.keys()}) for p in points]


def test_the_answers_on_an_h100s_figures(page):
    rows = [row for row in reference_points() if row["task"] == "train"]
    browser = page(rows)
    fitted = [row for row in rows if row["status"] == "ok"]
    counts = [re.search(r"(\d+) of (\d+) settings?", text) for text in texts(browser, "#section-1 strong")]
    assert [sum(int(found[n]) for found in counts if found) for n in (1, 2)] == [len(fitted), len(rows)]
    large = sorted(row["trial_id"][:8] for row in fitted if row["peak_reserved_bytes"] > 20 * GIB)
    assert 0 < len(large) < len(fitted) and filtered(browser, "status=ok reserved>20GiB") == large
    totals = set(texts(browser, "[data-name$=breakdown] .mark-text.role-mark text"))
    assert totals and totals <= {f"{row['peak_allocated_bytes'] / GIB:.2f} GiB" for row in fitted}


@pytest.mark.parametrize("narrow", [False, True])
def test_a_folder_that_an_h200_measured(page, tmp_path, narrow):
    """By `run train model=qwen3-0.6b method=lora batch_size=1,2,4,8 seq_len=512,2048 card=rtx-4070 --prune`."""
    shutil.copytree(DATA / "measured-on-h200", tmp_path / "demo")
    trials = read_folder(tmp_path / "demo").trials
    fitted = trials.filter(status="ok")
    browser = page(narrow=narrow, dark=narrow)
    fastest = f"{fitted['tokens_per_s'].max():,.0f} tokens/s"
    assert texts(browser, ".answer strong") == ["4 of 8 settings fit", "batch_size=1, seq_len=2048", fastest]
    assert "This is the speed of NVIDIA H200, which stood in for the rtx-4070." in texts(browser, ".caveat")
    assert min(marks_drawn(browser)) > 0 and "Memory over one step" in texts(browser, "figure svg text")

    totals = boxes(browser, "[data-name$=breakdown] .mark-text.role-mark text")
    assert sorted(total["text"] for total in totals) == sorted(
        f"{n / GIB:.2f} GiB" for n in fitted["peak_reserved_bytes"]
    )

    browser.find_element("css selector", ".stacks summary").click()
    oom = browser.find_element("css selector", ".stacks details[open] pre").text
    assert re.search(r"logits: 1 x bfloat16 \[2, 2048, 151936\] in \S+lm_head at transformers/\S+:\d+", oom)
    assert "checkpointing=true" in oom and "loss=chunked" in oom

    large = fitted.filter(pl.col("peak_reserved_bytes") > 8 * GIB)["trial_id"]
    assert len(large) == 2 and filtered(browser, "status=ok reserved>8GiB") == sorted(each[:8] for each in large)
    assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")


def test_a_folder_of_the_first_release(page, tmp_path):
    shutil.copytree(DATA / "released/0.1.0/results", tmp_path / "demo")
    browser = page()
    assert len(column(browser, "status")) == len(read_folder(tmp_path / "demo").trials)
    assert texts(browser, ".answer") and min(marks_drawn(browser)) > 0


BLOCKS = """
    from typing import Annotated
    import torch
    from orchestrator.params import Batch, Size

    def task(trial, n: Annotated[int, Size(), Batch()] = 1):
        x = torch.zeros(n * 2**24, dtype=torch.uint8, device=trial.device)
        return {"tokens_per_s": trial.measure(lambda: x.add_(1)).rate(n)}
"""


def hidden_cells(browser, selector):
    return [box["text"] for box in boxes(browser, selector) if box["right"] > 390]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_folder_that_was_measured_and_then_predicted(page, here, device):
    task = [f"{write('t.py', BLOCKS)}:task", "memory_limit=100MiB", "--out", "demo"]
    vramsweep("run", *task, "n=1,4,8,16", "--prune")
    vramsweep("predict", *task, "n=2,8")
    browser = page(narrow=True)
    assert texts(browser, ".scope") == ["measured", "predicted"]
    headlines = texts(browser, ".answer strong")
    assert headlines[:2] == ["2 of 4 settings fit", "n=4"] and headlines[3:5] == ["1 of 2 settings fit", "n=2"]
    assert any("Measured on a CPU" in text for text in texts(browser, ".caveat")) == (device == "cpu")
    assert all("128.0" in text and "MiB" in text for text in texts(browser, ".stacks pre") if "pruned" not in text)
    assert hidden_cells(browser, ".trials td[data-status]") == []
    assert len(filtered(browser, "needs>100MiB")) == 1 and column(browser, "needs") == ["128.0 MiB"]


def test_a_plan_shows_every_figure_on_a_narrow_screen(page, here):
    wishes = ["--tokens", "7200M", "--price", "l4=2", "--price", "h100=3", "--top", "3"]
    words = ["plan", f"{write('t.py', BLOCKS)}:task", "card=l4,h100", "n=1,2", *wishes, "--out", "demo"]
    choices = json.loads(vramsweep(*words, "--format", "json").stdout)
    browser = page(narrow=True)
    (answer,) = texts(browser, ".answer")
    assert f"≈{choices[0]['hours']:,.2f} hours" in answer and "for 7,200,000,000 tokens" in answer
    assert texts(browser, "td[data-header=cost]") == [f"≈{choice['cost']:,.2f}" for choice in choices]
    assert hidden_cells(browser, "#section-1 td") == []
    assert any("l4 is unverified" in text for text in texts(browser, ".caveat"))


CONTRASTS = """
    const light = colour => {
        const [r, g, b] = colour.match(/[\\d.]+/g).map(value => (value / 255) ** 2.2);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const paper = light(getComputedStyle(document.body).backgroundColor);
    const chosen = 'h1, p, strong, td, th, a[href^="#s"], .role-title text, .role-axis text, .role-legend text';
    return [paper, Array.from(document.querySelectorAll(chosen), element => {
        const ink = light(getComputedStyle(element)[element.tagName == 'text' ? 'fill' : 'color']);
        return Math.max(ink / paper, paper / ink);
    })];
"""


@pytest.mark.parametrize("rows", [lambda: GRID, reference_points], ids=["a sweep", "an H100's figures"])
def test_it_reads_on_a_narrow_screen_in_dark_mode(page, rows):
    browser = page(rows(), narrow=True, dark=True)
    assert browser.execute_script("return [innerWidth, document.documentElement.scrollWidth]") == [390, 390]
    drawn = boxes(browser, "figure svg.marks")
    # A map of many columns scrolls.
    assert len(drawn) > 1 and not hidden_cells(browser, "figure:not([data-name$=fits]) svg.marks, .answer, .stacks td")
    paper, contrasts = browser.execute_script(CONTRASTS)
    assert paper < 0.1 and min(contrasts) > 4.5
    emulate(browser, narrow=False, dark=False)
    wait_for(
        lambda: min(browser.execute_script(CONTRASTS)[1]) > 4.5 and boxes(browser, "figure svg.marks") != drawn, 30
    )


def test_a_table_too_large_for_the_page_says_what_it_leaves_out(page, monkeypatch):
    monkeypatch.setattr(packing, "MOST_BYTES", 40_000)
    draw = random.Random(0)
    browser = page([trial({"n": n}, step_s=draw.random(), wall_s=draw.random()) for n in range(2000)])
    kept = re.fullmatch(
        r"([\d,]+) of \1 trials. The page has room for only these of the 2,000.*", texts(browser, "output")[0]
    )
    assert kept and len(filtered(browser, "n<3")) == 3
    assert filtered(browser, "wall_s>0") is None and "use vramsweep show" in texts(browser, "output")[0]


def test_a_hundred_thousand_rows_stay_under_20_mb(browser, tmp_path):
    import numpy as np

    from orchestrator.results import tables

    results, count, draw = results_of(GRID[2:3]), 100_000, np.random.default_rng(0)
    one, index = results.trials, pl.int_range(count)
    sizes = [name for name in one.columns if name.endswith("_bytes") and one[name][0] and "total" not in name]
    results.tables["trials"] = one[[0] * count].with_columns(
        *(pl.Series(name, draw.integers(GIB, 9 * GIB, count)) for name in sizes if name != "cap_bytes"),
        *(
            pl.Series(name, draw.random(count))
            for name in ("step_s", "tokens_per_s", "wall_s", "load_s", "step_spread")
        ),
        *(pl.Series(name, [draw.bytes(8).hex() for _ in range(count)]) for name in ("trial_id", "row_id", "log")),
        batch_size=index // 2 + 1,
        checkpointing=index % 2 == 0,
    )
    tables.write(tmp_path, results)
    assert invoke("report", tmp_path).exit_code == 0
    assert (tmp_path / "report.html").stat().st_size < 20e6
    visit(browser, tmp_path / "report.html")
    assert texts(browser, "output") == ["100,000 of 100,000 trials"] and min(marks_drawn(browser)) > 0
    assert len(filtered(browser, "batch_size>=49999 status=ok")) == 4


@pytest.fixture(scope="module")
def explained(tmp_path_factory):
    """A small batch whose peak is in the optimizer, a larger one, and one that runs out of memory."""
    out = tmp_path_factory.mktemp("explained") / "demo"
    job = ("train", "model=smollm2-135m", "seq_len=64", "batch_size=1,16,256", "memory_limit=4GiB", "card=h100")
    vramsweep("predict", *job, "--out", out)
    return out


@pytest.mark.parametrize("narrow", [False, True], ids=["wide", "narrow"])
def test_memory_is_drawn_by_kind_at_the_peak_and_over_a_step(page, tmp_path, explained, narrow):
    shutil.copytree(explained, tmp_path / "demo")
    browser = page(narrow=narrow)
    peak, step = (texts(browser, f"figure:nth-child({number}) svg text") for number in (2, 3))
    assert {"optimizer temporaries", "saved for backward", "logits"} <= set(peak) & set(step)
    assert {"Memory over one step", "forward", "backward"} <= set(step)
    assert texts(browser, "figure:nth-child(3) option") == ["batch_size=16", "batch_size=1"]
    assert browser.execute_script("return document.documentElement.scrollWidth <= window.innerWidth")
    (opened,) = texts(browser, ".stacks pre")
    assert re.search(r"saved for backward +\d\.\d\d GiB", opened)
    assert "at transformers/" in opened


def test_the_name_of_a_short_last_stage_stays_on_a_narrow_screen(page):
    step = {"stages": [*["backward"] * 59, "optimizer"], "sizes": {"weights": [70 * GIB] * 60}}
    browser = page([trial({}, peak_allocated_bytes=70 * GIB) | {"@step_memory": json.dumps(step)}], narrow=True)
    (name,) = (box for box in boxes(browser, "[data-name$=step] svg text") if box["text"] == "optimizer")
    assert name["right"] <= boxes(browser, "[data-name$=step]")[0]["right"]


def test_every_part_of_a_peak_has_a_colour_of_its_own():
    assert {*BREAKDOWN.values(), *map(kind_label, Kind)} <= PART_COLOURS.keys()
    assert len(set(PART_COLOURS.values())) == len(PART_COLOURS)
