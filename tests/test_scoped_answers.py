"""What fits, the largest and the fastest: for each model, card and source, in the terminal as in the report."""

import one_process
import pytest
from folders import GIB, GRID, folder_of, results_of, search, trial
from support import invoke, vramsweep, write

from orchestrator.analysis.answers import answers_by_scope, checked_families
from orchestrator.present.report.compose import compose
from orchestrator.results.folder import read_folder

LARGEST, FASTEST, DISAGREE = (
    "The largest that fits",
    "The fastest that fits",
    "Where prediction and measurement disagree",
)


def answered(results):
    (family,) = checked_families(results_of(results) if isinstance(results, list) else results)
    return {each.scope.name: {answer.question: answer for answer in each.answers} for each in answers_by_scope(family)}


def row(batch_size, fits=True, params=None, **figures):
    outcome = (
        {"peak_allocated_bytes": batch_size * GIB, "tokens_per_s": 100.0 * batch_size} if fits else {"status": "oom"}
    )
    return trial({"batch_size": batch_size} | (params or {}), **outcome | figures)


def guess(batch_size, fits=True, card="l4", **figures):
    return row(batch_size, fits, {"card": card}, source="predicted", gpu_name=card, **figures)


def said(*words):
    return " ".join(invoke(*words).stdout.split())


def test_each_model_and_card_has_its_own_answers():
    most = {("small", "t4"): 4, ("small", "l4"): 8, ("big", "t4"): 1, ("big", "l4"): 2}
    rows = [row(n, n <= top, {"model": m, "card": c}) for (m, c), top in most.items() for n in (1, 2, 4, 8)]
    found = {name: each[LARGEST].headline for name, each in answered(rows).items()}
    assert found == {f"model={model}, card={card}": f"batch_size={top}" for (model, card), top in most.items()}


def test_many_cards_are_answered_in_a_table():
    rows = [guess(n, card=card, torch_version="2.11.0") for card in ("t4", "l4", "a40", "l40s", "h100") for n in (1, 2)]
    table = compose({"demo": results_of(rows)}).sections[0].tables[0]
    assert table.headers == ["For", "What fits", LARGEST, FASTEST] and len(table.cells) == 5
    assert table.cells[0][1].endswith("[1]") and "t4 is unverified" in table.notes[0] and "[" not in table.cells[4][1]


def test_a_pruned_point_goes_with_the_gpu_on_which_the_smaller_ran_out():
    pruned = {"status": "skipped", "error": "pruned: it ran out", "device": None, "gpu_name": None}
    rows = [row(1, gpu_name="A"), row(2, gpu_name="A"), row(1, gpu_name="B"), row(2, False, gpu_name="B")]
    found = answered([*rows, row(4, False, **pruned)])
    assert [found[name]["What fits"].headline for name in "AB"] == ["2 of 2 settings fit", "1 of 3 settings fit"]


@pytest.mark.parametrize("measured", [{"card": "l4"}, {}], ids=["emulated", "on the card itself"])
def test_what_was_measured_not_to_fit_is_no_answer(measured):
    found = answered([row(2, True, measured), row(8, False, measured), *map(guess, (2, 4, 8, 16))])
    (predicted,) = (each for name, each in found.items() if name.endswith("predicted"))
    assert (predicted[LARGEST].headline, predicted[FASTEST].headline) == ("batch_size=4", "≈400 tokens/s")
    assert predicted["What fits"].headline == "2 of 2 undisputed settings fit"
    assert predicted[DISAGREE].headline == "2 verdicts differ"
    assert "did not when measured at batch_size=8 on NVIDIA L4: batch_size=16" in predicted[DISAGREE].detail


@pytest.mark.parametrize(
    ("fits", "gib", "how"), [(True, 20, "more"), (True, 60, None), (False, 60, "less"), (False, 20, None)]
)
def test_a_measurement_under_another_limit_speaks_in_one_direction(fits, gib, how):
    capped = {"cap_bytes": gib * GIB, "gpu_total_bytes": None, "gpu_name": "h200"}
    predicted = row(8, fits, {"memory_limit": gib * GIB}, source="predicted", **capped)
    found = answered([row(8, not fits), predicted])[f"memory_limit={gib}.00 GiB, predicted"]
    assert f"when measured with {how} memory on NVIDIA L4" in found[DISAGREE].detail if how else DISAGREE not in found


def test_what_is_no_verdict_on_the_same_job_contradicts_nothing():
    others = [row(1, False, gpu_name="Tesla T4"), row(2, False, neighbour_oom=True), row(4, False, status="crashed")]
    predicted = answered([*others, guess(1), guess(2), guess(4)])["card=l4, predicted"]
    assert DISAGREE not in predicted and predicted[LARGEST].headline == "batch_size=4"
    assert predicted[LARGEST].caveats[0] == "When it was measured on NVIDIA L4, it crashed."


def test_a_time_is_held_to_one_measured_on_the_card_that_was_asked_for():
    measured = row(1, step_s=1.0, params={"card": "l4"}, emulated=True)
    (predicted,) = (
        found for scope, found in answered([measured, guess(1, step_s=3.0)]).items() if "predicted" in scope
    )
    assert "The step is off by up to +200%" in predicted[DISAGREE].detail


def test_a_prediction_that_was_too_careful_or_too_far_off_is_said_to_be():
    predicted = answered([row(1), row(4), guess(1, peak_allocated_bytes=2 * GIB), guess(4, False)])[
        "card=l4, predicted"
    ]
    assert "was predicted not to fit, and did" in predicted[DISAGREE].detail
    assert (
        "The peak is off by up to +100%: 2.00 GiB at batch_size=1, and 1.00 GiB measured" in predicted[DISAGREE].detail
    )
    assert "that stands: 1.00 GiB allocated, 100 tokens/s" in predicted[FASTEST].caveats[0]


def test_a_stand_in_is_no_check_of_a_predicted_speed():
    emulated = answered([row(1, params={"card": "l4"}, emulated=True, gpu_name="NVIDIA H200"), guess(1)])["predicted"]
    assert emulated["Speed"].caveats[0] == "It was also measured on NVIDIA H200, and that stands: 1.00 GiB allocated."
    on_cpu = [row(n, params={"card": "l4"}, device="cpu", gpu_name=None) for n in (1, 2)]
    found = answered([*on_cpu, guess(1), guess(2, False)])
    assert found["predicted"][FASTEST].caveats[0] == "It was also measured on a CPU, where it fits too."
    assert "on a GPU it may yet be right" in found["predicted"][DISAGREE].caveats[0]
    assert "This is the speed of a CPU." in found["measured"][FASTEST].caveats


def test_what_ran_out_says_what_would_hold_it():
    loose = "needed_bytes is enough, but as little as 29.00 GiB might do"
    rows = [guess(1), guess(32, False, needed_bytes=30 * GIB, warnings=loose), guess(64, False, needed_bytes=60 * GIB)]
    fitting = answered(rows)[""]["What fits"]
    assert "would fit in 30.00 GiB to 60.00 GiB" in fitting.detail and "needed_bytes" not in " ".join(fitting.caveats)


def test_equal_peaks_have_no_highest():
    assert list(answered([trial({"lr": lr}, peak_allocated_bytes=GIB) for lr in (0.1, 0.2)])[""]) == ["What fits"]


def test_a_prompt_and_its_answer_add_up():
    lengths = [(4096, 16), (1024, 512)]
    rows = [row(1, params={"seq_len": prompt, "new_tokens": new}) for prompt, new in lengths]
    largest = answered(rows)[""][LARGEST]
    assert largest.headline == "seq_len=4096, new_tokens=16"
    assert "(4,112)" in largest.detail and "too: seq_len=1024, new_tokens=512" in largest.detail


def test_a_number_that_needs_no_more_memory_is_no_size():
    rows = [trial({"chunks": n}, peak_allocated_bytes=8 * GIB // n) for n in (1, 2, 4)]
    assert list(answered(rows)[""]) == ["What fits", "The highest peak that fits"]


def test_of_equals_the_heaviest_is_the_largest():
    rows = [
        row(n, params={"dtype": d}, peak_allocated_bytes=n * b) for d, b in (("half", 2), ("float", 4)) for n in (1, 2)
    ]
    assert "dtype=float" in answered(rows)[""][LARGEST].detail


def test_a_caveat_stands_beside_the_answers_that_it_bears_on():
    paged = "paged optimizer state lies outside the allocator; times on l4 are unverified"
    found = answered([guess(1, tokens_per_s=900.0, warnings=paged), guess(2, close=True)])[""]
    beside = {question: " ".join(answer.caveats) for question, answer in found.items()}
    assert ["aged optimizer" in text for text in beside.values()] == [True, False, True]
    assert ["Times on l4" in text for text in beside.values()] == [False, False, True]
    assert ["close call" in text for text in beside.values()] == [True, True, False]
    assert all("card l4 is unverified" in text for text in beside.values())


def test_the_terminal_gives_the_answers_of_the_report(tmp_path):
    folder = folder_of(tmp_path / "demo", [*GRID, guess(1), guess(2)])
    text, answers = said("show", folder), compose({"demo": read_folder(folder)}).sections[0].answers
    assert len(answers) == 6
    assert [words for a in answers for words in (a.headline, a.detail, *a.caveats) if words not in text] == []
    assert "What fits" not in said("show", folder, "--format", "csv") + said("show", folder, "--where", "status=ok")


def test_a_search_has_the_same_caveats_in_the_terminal_and_in_the_report(tmp_path):
    at_answers = {
        "t4": guess(2, card="t4", close=True, warnings="a real t4 has no bfloat16"),
        "l4": guess(8, stopped_early=True),
        "h100": guess(16, card="h100", torch_version="2.11.0"),
    }
    searches = [
        search({"card": card}, best, size, source="predicted", position=size, headroom=0.05)
        for (card, best), size in zip(at_answers.items(), (2, 8, 16), strict=True)
    ]
    folder = folder_of(tmp_path / "demo", [*at_answers.values(), row(4, False, {"card": "l4"})], searches)
    table = compose({"demo": read_folder(folder)}).sections[0].tables[0]
    see = {cells[table.headers.index("card")]: cells[table.headers.index("see")] for cells in table.cells}
    beside = {card: " ".join(note for note in table.notes if note[:3] in marks) for card, marks in see.items()}
    assert all(words in beside["t4"] for words in ("no bfloat16", "t4 is unverified", "close call"))
    assert all(words in beside["l4"] for words in ("did not when measured at batch_size=4", "stopped early"))
    assert beside["h100"] == ""
    text = said("show", folder).partition("The largest batch_size")[2]
    assert table.caption == "With 5% of the memory left free." and table.caption in text
    assert [words for words in (*table.notes, *see.values(), "Predicted, not measured") if words not in text] == []


def test_probes_in_a_folder_that_did_not_note_them():
    rows = [row(n, n < 3, {"dtype": dtype}) for dtype in ("half", "float") for n in (1, 2, 3)]
    found = answered(results_of(rows, [search({"dtype": "half"}, rows[1], 2, probes=3)]))[""]
    assert found["What fits"].headline == "2 of 3 settings fit" and "3 that a search tried" in found["What fits"].detail


TASK = """
    from typing import Annotated
    import torch
    from orchestrator.params import Batch, Size

    def task(trial, n: Annotated[int, Size(), Batch()] = 1, width: int = 1):
        x = torch.zeros(n * 2**20, dtype=torch.uint8, device=trial.device)
        trial.measure(lambda: x.add_(1))
"""


def test_counts_have_the_pruned_points_and_no_probes_whatever_ran_first(here):
    write("t.py", TASK)
    cap = "memory_limit=10.5MiB"
    one_process.run("t.py:task", cap, "n=1,2,16,32", "width=1,2", prune=True)
    one_process.run("t.py:task", cap, largest=one_process.search())
    found = answered(read_folder("out"))[""]
    assert found["What fits"].headline == "4 of 8 settings fit" and "2 pruned" in found["What fits"].detail
    assert found[LARGEST].headline == "n=10"  # `width` is a size only by its name, and the task has marked its own
    one_process.run("t.py:task", cap, "n=10")
    assert answered(read_folder("out"))[""]["What fits"].headline == "5 of 9 settings fit"


def test_the_probes_of_an_interrupted_search_stay_probes(here):
    write("t.py", TASK)
    job = ("t.py:task", "memory_limit=10.5MiB")
    assert one_process.run(*job, largest=one_process.search(), interrupt_after=2) is None
    assert len(read_folder("out").trials) == 2 and answered(read_folder("out")) == {}
    one_process.run(*job, largest=one_process.search())
    found = answered(read_folder("out"))[""]
    assert list(found) == [LARGEST] and found[LARGEST].headline == "n=10"


def test_a_plan_outlasts_later_runs_until_its_rows_are_replaced(here):
    write("t.py", TASK)
    vramsweep("plan", "t.py:task", "card=l4", "n=1,2,4", "--price", "l4=2", "--top", "2", "--out", "out")
    one_process.run("t.py:task", "card=l4", "n=4")
    opening = compose({"out": read_folder("out")}).sections[0]
    first, table = opening.answers[0], opening.tables[0]
    assert first.question == "The plan's fastest choice" and first.headline.startswith("≈")
    assert (table.headers[-2:], [cells[-1] for cells in table.cells]) == (["cost/M", "measured"], ["ok", "-"])
    assert [answer.headline for answer in opening.answers if answer.question == "What fits"] == ["1 of 1 setting fits"]
    assert first.headline in said("show", "out") and table.title in said("show", "out")
    again = vramsweep("predict", "t.py:task", "card=l4", "n=2,4", "--rerun", "--out", "out").stdout
    assert "It was also measured on a CPU" in again and "The plan: Out of date" in said("show", "out")
