import itertools
import re
import xml.etree.ElementTree as ET

import pytest
from folders import GIB, GRID, MARKUP, folder_of, results_of, search, training, trial
from support import invoke

import orchestrator
from orchestrator.present.report.compose import compose


def report_of(rows, searches=()):
    return compose({"demo": results_of(rows, searches)})


def answers(report):
    return {answer.question: answer for answer in report.sections[0].answers}


def data_of(report, name):
    (chart,) = (chart for chart in report.charts if chart.name.endswith(name))
    return chart.spec["data"]["values"]


def test_it_opens_with_the_answers():
    report = report_of(GRID)
    found = answers(report)
    assert found["What fits"].headline == "5 of 6 settings fit"
    assert found["The largest that fits"].headline == "batch_size=16"
    assert "checkpointing=true: 10.00 GiB" in found["The largest that fits"].detail
    assert (found["The fastest that fits"].headline, found["The fastest that fits"].marks) == (
        "1,733 tokens/s",
        ["emulated"],
    )
    assert "NVIDIA L4" in report.notices["emulated"]
    assert report.sections[0].tables[0].cells[0][:4] == [
        "oom",
        "1",
        "Out of memory in the stage backward",
        "checkpointing=false, batch_size=16",
    ]


def test_the_charts_hold_the_figures():
    report = report_of(GRID)
    cells = {(cell["row"], cell["column"]): cell["text"] for cell in data_of(report, "fits")}
    assert (cells["checkpointing=false", "16"], cells["checkpointing=true", "4"]) == ("OOM", "4.00 GiB")
    bar = [part for part in data_of(report, "breakdown") if part["row"] == "checkpointing=false, batch_size=4"]
    # Under a cap on the allocator, the context is outside the limit, so it is no part of the bar.
    assert [(part["part"], part["to"]) for part in bar[:2]] == [("weights", 2), ("activations", 6)]
    assert (bar[-1]["part"], bar[-1]["limit"]) == ("allocator slack", 14)
    assert sorted(dot["x"] for dot in data_of(report, "frontier") if "best" in dot) == [2.5, 3, 6, 10]


def test_shared_times_are_not_ranked_with_others():
    quick = {"tokens_per_s": 9e9, "shared": True}
    report = report_of([*GRID, training(2, False, **quick), training(16, True, params={"repeat": 2}, **quick)])
    assert answers(report)["The fastest that fits"].headline == "1,733 tokens/s"
    assert max(dot["y"] for name in ("speed-batch_size", "frontier") for dot in data_of(report, name)) < 2000
    assert any("~9e+09" in row for row in report.sections[-2].tables[0].cells)


def test_a_setting_fits_only_if_every_repeat_does():
    rows = [training(1, False, params={"repeat": n}, tokens_per_s=speed) for n, speed in enumerate((1.0, 2.0, 90.0))]
    rows += [training(4, False), training(4, False, params={"repeat": 2}, status="oom")]
    found = answers(report_of(rows))
    assert [answer.headline for answer in found.values()] == ["1 of 2 settings fit", "batch_size=1", "2 tokens/s"]


def predicted(batch_size, checkpointing, **figures):
    return training(batch_size, checkpointing, **{"source": "predicted", "emulated": False} | figures)


def test_predictions_are_marked_and_kept_apart():
    report = report_of([*GRID, *(predicted(size, False, tokens_per_s=9e3 + size) for size in (1, 2, 3))])
    assert "predicted, checkpointing=false" in {cell["row"] for cell in data_of(report, "fits")}
    for name in ("speed-batch_size", "frontier"):
        pictures = {(entry["slice"], entry["y"] > 9000) for entry in data_of(report, name)}
        assert pictures == {(0, False), (1, True)}
        assert all(("≈" in entry["tip"]) == (entry["y"] > 9000) for entry in data_of(report, name))
    assert sorted(dot["x"] for dot in data_of(report, "frontier") if "best" in dot and dot["y"] < 9000) == [
        2.5,
        3,
        6,
        10,
    ]
    assert "≈" in report.notices["predicted"]


def test_predictions_from_before_they_had_times():
    report = report_of([predicted(size, False, step_s=None, tokens_per_s=None) for size in (1, 2)])
    assert list(answers(report)) == ["What fits", "The largest that fits"] and "≈" not in report.notices["predicted"]


def test_a_chart_of_very_many_settings_says_that_it_has_a_sample():
    sizes = itertools.product(range(1, 301), range(1, 11))
    report = report_of([trial({"width": w, "depth": d}, peak_allocated_bytes=w * d) for w, d in sizes])
    drawn = len(data_of(report, "fits"))
    assert 500 < drawn < 1500 and f"a sample of {drawn:,} of the 3,000 settings" in report.charts[0].caption


def test_markdown_has_caveats_and_whole_errors(here):
    error = "RuntimeError: " + "x" * 400 + "\nthe cause"
    folder = folder_of(
        here / "demo",
        [training(1, False, warnings="no peak counts it"), training(2, False, status="error", error=error)],
    )
    assert invoke("report", folder, "-o", "r.md").exit_code == 0
    text = (here / "r.md").read_text()
    assert "  - No peak counts it." in text and "x" * 400 + "\n    the cause" in text


def test_a_gpu_is_no_stand_in_for_the_card_that_it_is(here):
    on_an_l4 = [training(size, False, params={"card": "l4"}) for size in (1, 2)]
    pruned = trial({"batch_size": 64, "checkpointing": False, "card": "l4"}, status="skipped", emulated=True)
    for rows, is_emulated in (([*on_an_l4, pruned | {"gpu_total_bytes": None}], False), (GRID, True)):
        folder = folder_of(here / str(is_emulated), rows)
        assert invoke("report", folder, "-o", "r.md").exit_code == 0
        shown = (invoke("show", folder).output, invoke("show", folder, rows[0]["trial_id"]).output)
        for text in (*shown, (here / "r.md").read_text()):
            assert ("emulated" in text) == is_emulated
            assert is_emulated or not re.search("stood in|unverified", text)


def test_a_search_leads_with_its_answer():
    table = report_of(GRID, [search({"checkpointing": False, "card": "t4"}, GRID[4], 4)]).sections[0].tables[0]
    assert table.title == "The largest batch_size that fits"
    assert table.cells == [["false", "4", "[1][2]", "5", "memory", "6.00 GiB", "1,400", "emulated"]]
    assert "t4 is unverified" in table.notes[0] and "NVIDIA L4, which stood in" in table.notes[1]


def test_exits_are_told_apart_and_point_to_their_logs():
    rows = [trial({"n": n}, status="crashed", error=f"sys.exit({n})", exit_code=n, log="logs/x.log") for n in (2, 3)]
    wholes = report_of(rows).sections[0].tables[0].wholes
    assert [whole.split()[-1] for whole in wholes] == [row["trial_id"][:8] for row in rows]


def test_folders_with_the_same_points_stay_apart(here):
    folders = [folder_of(here / name / "demo", GRID) for name in ("main", "branch")]
    assert invoke("report", *folders, "-o", "both.md").exit_code == 0
    text = (here / "both.md").read_text()
    assert "10 of 12 settings fit" in text
    assert "branch/demo" in text
    assert str(here) not in text


def test_markdown_and_pictures(here):
    rows = [training(size, False, params={"note": f"{MARKUP}|*{size}"}) for size in (1, 2)]
    folder = folder_of(here / "demo", rows, summary="select max(step_s) as slowest_s from trials")
    written = invoke("report", folder, "-o", "out/r.md", "--charts", "svg").stdout.split()
    text = (here / "out/r.md").read_text()
    assert r"| &lt;/script&gt;&lt;b&gt;\|\*2 |" in text
    assert "| slowest_s |\n|--:|\n| 500 ms |" in text
    assert [f"out/{link}" for link in re.findall(r"!\[.*]\((.*)\)", text)] == written[:-1]
    assert "4.00 GiB" in "".join(ET.parse(written[0]).getroot().itertext())
    written = invoke("report", folder_of(here / "one", rows[:1]), "--charts", "png").stdout.split()
    assert (here / written[0]).read_bytes().startswith(b"\x89PNG")
    assert written[-1] == str(here / "one/report.html")


def test_bad_requests_and_thin_folders(here):
    empty = folder_of(here / "empty", [], summary="select * from nothing", expect=[{"status": "ok"}])
    assert invoke("report", empty, "-o", "r.pdf").exit_code == 2
    assert invoke("report", here / "nowhere").exit_code == 2
    assert invoke("report", empty, "-o", empty / "sweep.json/r.html").exit_code == 2
    assert invoke("report", empty).exit_code == 0
    text = (empty / "report.html").read_text()
    assert all(words in text for words in ("No trial has finished", "could not be made", "as far as judging"))


def test_the_library_writes_what_the_command_does(tmp_path):
    folder = folder_of(tmp_path / "run", [trial({"batch_size": n}, peak_allocated_bytes=n * GIB) for n in (1, 2)])
    assert invoke("report", folder, "-o", tmp_path / "command.md").exit_code == 0
    written = orchestrator.report(str(folder), output=tmp_path / "library.md")
    assert "batch_size=2" in written.read_text() and written.read_text() == (tmp_path / "command.md").read_text()
    assert orchestrator.report(folder) == folder / "report.html"
    with pytest.raises(orchestrator.InputError, match="choose png or svg"):
        orchestrator.report(folder, charts="pdf")
