"""How far a script is run, and what its row says about the rest."""

import pytest
from support import both_ways, invoke, rows, trial_of, vramsweep, write

from orchestrator import digests
from orchestrator.sweep.load import load_sweep

MIB = 2**20
NETS = """
import sys, torch
where = "cuda" if torch.cuda.is_available() else "cpu"

def learner(width):
    net = torch.nn.Linear(width, width, bias=False).to(where)
    optimizer = torch.optim.Adam(net.parameters())

    def update():
        net(torch.ones(width, device=where)).sum().backward()
        optimizer.step()
    return update
"""

EVALUATES_LATER = """
    import sys
    import torch

    size, where = int(sys.argv[1]), "cuda" if torch.cuda.is_available() else "cpu"
    net = torch.nn.Linear(64, 65536).to(where)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for turn in range(1, 21):
        net(torch.randn(size, 64, device=where)).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if turn % 10 == 0:
            with torch.no_grad():
                net(torch.randn(8 * size, 64, device=where)).mean()
"""


def test_a_search_says_that_it_stopped_early_and_until_end_finds_the_later_limit(here):
    write("later.py", EVALUATES_LATER)
    words = ("script", "script=later.py", "args={size}", "card=t4", "for_torch=2.11", "until=steps,end")
    done = vramsweep("fit", *words, "--largest", "size", "--step", "256", "--predict", "--out", "out")
    assert "[1] The script was stopped early" in done.stdout
    assert [line.split()[0] for line in done.stdout.splitlines() if "memory " in line and " [1]" in line] == ["steps"]
    answers = rows("query", "out", "select until, largest, stopped_early from fits")
    assert [tuple(answer.values()) for answer in answers] == [("steps", 56_576, True), ("end", 6_912, False)]


@both_ways
@pytest.mark.parametrize(("turn", "stage"), [(4, "step"), (11, "later")])
def test_until_end_sees_a_peak_in_a_timed_step_and_after_the_last(here, how, turn, stage):
    loop = f"for n in range(12):\n update()\n if n == {turn}: torch.empty(2**25, device=where)"
    write("s.py", f"{NETS}update = learner(8)\n{loop}")
    row = trial_of("script", script="s.py", until="end", **how).columns
    assert (row["status"], row["stopped_early"], row["peak_stage"]) == ("ok", False, stage)
    assert row["peak_allocated_bytes"] > 128 * MIB
    warnings = row["warnings"] or ""
    assert ("step_s includes" in warnings) == (not how) and "before any was timed" not in warnings
    row = trial_of("script", script="s.py", until="end", memory_limit="120MiB", **how).columns
    assert (row["status"], row["stage"]) == ("oom", stage)


@pytest.mark.parametrize(
    ("updates", "stopped", "warning"),
    [(0, False, None), (2, False, "before any was timed"), (5, False, "only with until=end"), (8, True, None)],
)
def test_a_script_that_ends_by_itself_was_not_stopped(here, updates, stopped, warning):
    write("s.py", f"{NETS}update = learner(8)\nfor _ in range({updates}): update()")
    row = trial_of("script", script="s.py").columns
    assert (row["status"], row["stopped_early"]) == ("ok", stopped)
    assert warning in row["warnings"] if warning else row["warnings"] is None


@both_ways
@pytest.mark.parametrize(
    "loop",
    [
        "while True: small(); large()",
        "small()\nwhile True: large()",
        "while True: small(); small(); small(); small(); small(); large()",
    ],
    ids=["in turn", "one after the other", "every fifth"],
)
def test_a_second_optimizer_is_counted_and_the_script_is_still_stopped(here, how, loop):
    write("s.py", f"{NETS}small, large = learner(8), learner(512)\n{loop}")
    row = trial_of("script", script="s.py", timeout=60, **how and how | {"card": "h100"}).columns  # it has no caveat
    assert (row["status"], row["stopped_early"], row["warnings"]) == ("ok", True, None)
    assert row["optimizer_bytes"] == pytest.approx(2 * MIB, rel=0.01)


def test_on_a_cpu_the_second_optimizers_state_is_seen_beside_its_activations(here):
    write("s.py", f"{NETS}small, large = learner(8), learner(512)\nwhile True: small(); torch.empty(2**22); large()")
    assert trial_of("script", script="s.py").columns["peak_allocated_bytes"] == pytest.approx(20 * MIB, rel=0.01)


def test_a_script_that_makes_a_new_optimizer_in_every_step_is_still_stopped(here):
    write("s.py", f"{NETS}main, kept = learner(8), []\nwhile True: main(); kept.append(learner(8)); kept[-1]()")
    assert trial_of("script", script="s.py", timeout=60).columns["stopped_early"]


def test_an_optimizer_that_has_yet_to_update_is_warned_of(here):
    write("s.py", f"{NETS}small, large = learner(8), learner(512)\nfor _ in range(50): small()\nlarge()")
    assert "Adam had made no update" in trial_of("script", script="s.py").columns["warnings"]


def test_a_name_in_the_braces_stays_the_scripts_own(here):
    write("s.py", f"{NETS}print(*sys.argv[1:])\nupdate = learner(8)\nwhile True: update()")
    for until, worst_case in (("end", True), (3, "maybe")):
        outcome = trial_of("script", script="s.py", args="{until} {worst_case}", until=until, worst_case=worst_case)
        assert outcome.log.decode() == f"{until} {worst_case}\n"
        assert (outcome.columns["stopped_early"], outcome.columns["warnings"]) == (True, None)


def test_the_new_parameters_change_no_id(here):
    """An id is a digest of the values that differ from their defaults, and a name in the braces has no default."""
    write("s.py", "")
    for given, defaults in (({}, {"until": "steps", "worst_case": False}), ({"args": "{until}", "until": "steps"}, {})):
        (point,) = load_sweep({"task": "script", "params": {"script": "s.py", **given, **defaults}}).points
        assert point.trial_id == digests.of_value(["script", {"script": "s.py", **given}])


@pytest.mark.parametrize(
    ("words", "said"),
    [(["until=ned"], "did you mean 'end'?"), (["worst_case=3"], "worst_case"), (["args={until}"], "nothing gives")],
)
def test_their_values_are_checked(here, words, said):
    write("s.py", "")
    result = invoke("run", "script", "script=s.py", *words)
    assert (result.exit_code, said in result.stderr) == (2, True), result.stderr
