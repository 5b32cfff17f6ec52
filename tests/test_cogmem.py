import json
import re
from collections import Counter

import pytest
from study_support import SMOL, TOY, run_task

from orchestrator.tasks.studies.cogmem.benchmark import WEIGHTS, accuracies, chance, make_cases, score
from orchestrator.tasks.studies.cogmem.facts import FACTS

CONSTANTS = [
    *"ABCDEF",
    *(f"{a} and {b}" for a in "ABCD" for b in "BCDE"),
    *("", "none", "F none", "A B C D E F none", "Lisbon", "I am confident that they conflict, so trust the first."),
    " ".join(values[0] for _, values in FACTS),
]


def of_axis(axis, count=20, seed=0):
    return [case for case in make_cases(count, seed) if case.axis == axis]


def test_cases_follow_the_seed():
    assert make_cases(20, 1) == make_cases(20, 1) != make_cases(20, 2)
    assert len({case.turns for case in make_cases(200, 1)}) > 990


@pytest.mark.parametrize("form", ["{}", "The answer is {}.", "**{}**", "A good answer would be ({})"])
def test_a_perfect_reply_scores_100(form):
    cases = make_cases(30, 0)
    assert score(accuracies(cases, (form.format(" and ".join(sorted(case.answer))) for case in cases))) == 100


@pytest.mark.parametrize(("count", "seed"), [(3, 0), (20, 42), (60, 7)])
def test_no_constant_reply_beats_chance_on_any_axis(count, seed):
    cases = make_cases(count, seed)
    levels = chance(cases)
    for reply in CONSTANTS:
        assert all(value <= levels[axis] for axis, value in accuracies(cases, [reply] * len(cases)).items()), reply


def test_chance_is_that_of_balanced_answers():
    levels = {"acquisition": 1 / 4, "recall": 1 / 6, "decay": 1 / 2, "conflict": 1 / 5, "consolidation": 1 / 2}
    assert chance(make_cases(60, 0)) == pytest.approx(levels)


def test_an_echo_scores_nothing_and_half_an_echo_no_more_than_chance():
    cases = make_cases(60, 0)
    for echo in ("\n".join, lambda turns: turns[0], lambda turns: turns[-1]):
        assert score(accuracies(cases, (echo(case.turns) for case in cases))) == 0
    for length in (50, 80, 120, 160):
        assert score(accuracies(cases, (case.turns[0][:length] for case in cases))) <= score(chance(cases))


def test_a_reply_must_name_the_answer_and_nothing_else():
    case = of_axis("recall")[1]
    assert [reply for reply in ("B", "b.", "B) the note", "It is B, a fine note") if not case.passes(reply)] == []
    assert [reply for reply in ("A or B", "B, not C", "Because", "", "2") if case.passes(reply)] == []


def test_the_unrelated_turns_reach_the_prompt():
    assert {(len(case.turns) - 3) // 2 for case in of_axis("acquisition")} == {2, 5, 10}


def test_the_answers_follow_from_the_prompts():
    """Solves four axes by reading the text alone."""
    for case in make_cases(50, 3):
        notes = dict(re.findall(r"^([A-F])\) (.*)$", case.turns[0], re.MULTILINE))
        if case.axis == "acquisition":
            assert case.passes(re.search(r"My [^.]* is (\w+)\.", case.turns[0])[1])
        elif case.axis in ("decay", "consolidation"):
            pick = min if case.axis == "decay" else max
            assert case.passes(pick(notes, key=lambda letter: int(re.search(r"\d+", notes[letter])[0])))
        elif case.axis == "conflict":
            about = {letter: note.rpartition(" is ")[0] for letter, note in notes.items()}
            twice = [letter for letter in notes if Counter(about.values())[about[letter]] > 1]
            assert case.passes(" ".join(twice) or "none")


def test_random_weights_have_no_score():
    metrics = run_task("cogmem-score", model=TOY, weights="random", cases_per_axis=2, new_tokens=1).metrics
    assert metrics.pop("chance_score") == 50
    assert set(metrics.values()) == {None}


@pytest.mark.hub
def test_a_real_model_is_asked_through_its_template_and_its_replies_are_kept():
    settings = {"dtype": "float32", "cases_per_axis": 1, "new_tokens": 7, "batch_size": 5}
    outcome = run_task("cogmem-score", model=SMOL, **settings)
    replies = json.loads(outcome.files["replies.json"])
    assert [row["axis"] for row in replies] == list(WEIGHTS)
    assert all(row["prompt"].endswith("<|im_start|>assistant\n") and row["reply"] for row in replies)
    assert outcome.metrics["score"] == pytest.approx(100 * sum(WEIGHTS[r["axis"]] for r in replies if r["passed"]))
