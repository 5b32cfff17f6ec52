import json
import random
import shutil

import pytest
from folders import GIB, folder_of, results_of, search, trial
from support import invoke

import orchestrator
from orchestrator.analysis.compare import judge_times
from orchestrator.analysis.pairing import Pair
from orchestrator.results.store import open_store


def point(batch_size, repeat=None, params=None, **figures):
    given = {"batch_size": batch_size} | ({"repeat": repeat} if repeat else {}) | (params or {})
    usual = {"peak_allocated_bytes": GIB, "step_s": 1.0} if figures.get("status", "ok") == "ok" else {}
    return trial(given, **usual | figures)


def repeats(batch_size, *times, **figures):
    return [point(batch_size, number, step_s=time, **figures) for number, time in enumerate(times, 1)]


@pytest.fixture
def compared(tmp_path):
    def run(base, new, *flags, code, searches=((), ())):
        for name, rows, answers in zip(("base", "new"), (base, new), searches, strict=True):
            if not (tmp_path / name).exists():
                folder_of(tmp_path / name, rows, answers)
        done = invoke("compare", tmp_path / "base", tmp_path / "new", *flags)
        assert done.exit_code == code, done.output
        assert "json" in flags or max(map(len, done.stdout.splitlines())) <= 80
        return json.loads(done.stdout) if "json" in flags else " ".join(done.stdout.split())

    return run


@pytest.mark.parametrize(("base_value", "is_noted"), [("none", True), ("RMSNorm", False), (None, False)])
def test_a_change_of_hub_kernels_is_noted(compared, base_value, is_noted):
    text = compared([point(1, hub_kernels=base_value)], [point(1, hub_kernels="RMSNorm")], code=0)
    assert ("hub_kernels none -> RMSNorm" in text, "hub_kernels" in text) == (is_noted, is_noted)


def test_memory_beyond_the_tolerance_is_a_regression(compared):
    base = [point(1), point(2), point(3)]
    new = [point(3), point(2, peak_allocated_bytes=int(1.05 * GIB)), point(1, peak_allocated_bytes=GIB // 2)]
    text = compared(base, new, code=1)
    assert "Regression at batch_size=2: peak_allocated_bytes 1.00 GiB -> 1.05 GiB (+5.0%)" in text
    assert "1 regression, 1 better, 1 same" in text
    rows = compared(base, new, "--memory-tolerance", "6%", "--format", "json", code=0)
    changes = {row["params"]["batch_size"]: row["change"] for row in rows if row["metric"] == "peak_allocated_bytes"}
    assert changes == {1: -0.5, 2: pytest.approx(0.05), 3: 0}


@pytest.mark.parametrize(
    ("was", "now", "code"),
    [("ok", "oom", 1), ("ok", "skipped", 1), ("ok", "error", 1), ("oom", "ok", 0), ("oom", "error", 0)],
)
def test_only_losing_an_ok_is_a_regression(compared, was, now, code):
    assert f"{was} -> {now}" in compared([point(1, status=was)], [point(1, status=now)], code=code)


def test_the_library_gives_the_findings_as_a_frame(tmp_path):
    base = folder_of(tmp_path / "base", [point(1), point(2)])
    new = folder_of(tmp_path / "new", [point(1, peak_allocated_bytes=GIB + GIB // 16), point(2, status="oom")])
    worse = orchestrator.compare(base, str(new)).filter(verdict="regression")
    assert worse.select("params", "metric", "base", "change", "new_status").rows() == [
        ('{"batch_size": 1, "seed": 0, "warmup": 2, "steps": 5}', "peak_allocated_bytes", GIB, 1 / 16, None),
        ('{"batch_size": 2, "seed": 0, "warmup": 2, "steps": 5}', "status", None, None, "oom"),
    ]
    for tolerance in ("7%", 0.07):
        findings = orchestrator.compare(base, new, memory_tolerance=tolerance)
        assert findings.filter(verdict="regression")["metric"].to_list() == ["status"]
    for wrong in (7, None):
        with pytest.raises(orchestrator.InputError, match=f"'{wrong}' is not a share"):
            orchestrator.compare(base, new, memory_tolerance=wrong)
    with pytest.raises(orchestrator.InputError, match="No value of batch_size is in both"):
        orchestrator.compare(base, folder_of(tmp_path / "other", [point(3)]))


def test_one_failed_repeat_is_a_regression(compared):
    new = [*repeats(1, 1.0, 1.0), point(1, 3, status="crashed")]
    assert "ok -> 1 crashed, 2 ok" in compared(repeats(1, 1.0, 1.0, 1.0), new, code=1)


def test_a_slowdown_must_be_large_and_beyond_the_noise(compared):
    base = [*repeats(1, 1.0, 1.001, 0.999), *repeats(2, 0.7, 1.0, 1.4), *repeats(3, 1.0, 1.001, 0.999)]
    new = [*repeats(1, 1.05, 1.051, 1.049), *repeats(2, 0.9, 1.3, 1.7), *repeats(3, 1.0, 1.001, 0.999)]
    text = compared(base, new, code=0)
    assert "Cannot tell at batch_size=2" in text
    assert "3 and 3 trials" in text
    assert "Regression at batch_size=1: step_s" in compared(base, new, "--time-tolerance", "0.03", code=1)


@pytest.mark.parametrize(("time", "code"), [(1.2, 0), (2.0, 1)])
def test_without_repeats_only_a_gross_slowdown_counts(compared, time, code):
    assert "taken as 10%" in compared([point(1)], [point(1, step_s=time)], code=code)


@pytest.mark.parametrize(
    ("figures", "why"),
    [
        ({"shared": True}, "the device was shared"),
        ({"neighbour_bytes": GIB}, "another program was on the card"),
        ({"gpu_name": "Tesla T4"}, "NVIDIA L4 -> Tesla T4"),
    ],
)
def test_times_that_are_not_alike_are_not_judged(compared, figures, why):
    text = compared(repeats(1, 1.0, 1.0), repeats(1, 9.0, 9.0, **figures), code=0)
    assert why in text
    assert "1 unsure" in text


def test_an_oom_that_a_neighbour_may_have_caused_is_no_verdict(compared):
    new = [point(1, status="oom", neighbour_oom=True), point(2, 1, status="oom", neighbour_oom=True)]
    rows = compared([point(1), point(2)], [*new, point(2, 2, status="oom")], "--format", "json", code=1)
    assert [row["verdict"] for row in rows] == ["unsure", "regression"]


@pytest.mark.parametrize("saved_by", ["copying", "polars"])
def test_a_table_saved_under_another_name_is_the_one_compared(tmp_path, saved_by):
    folder = folder_of(tmp_path / "o", [point(1), point(2)])
    before = folder / "before.parquet"
    if saved_by == "copying":
        shutil.copy(folder / "trials.parquet", before)
    else:
        orchestrator.load(folder).write_parquet(before)
    with open_store(folder, {}, print) as store:
        store.add(point(1, peak_allocated_bytes=50 * GIB))
    done = invoke("compare", before, folder / "trials.parquet")
    assert (done.exit_code, "1.00 GiB -> 50.00 GiB" in " ".join(done.stdout.split())) == (1, True)
    assert invoke("compare", folder / "history.parquet", folder / "trials.parquet").exit_code == 2
    assert "not a table of trials" in invoke("compare", shutil.copy(folder / "stages.parquet", before), folder).stderr


def test_shared_repeats_and_other_cards_stay_out_of_a_mean(compared):
    new = [*repeats(1, 1.0, 1.0), point(1, 3, step_s=9.0, shared=True), *repeats(1, 9.0, 9.0, gpu_name="Tesla T4")]
    rows = compared(repeats(1, 1.0, 1.0), new, "--format", "json", code=0)
    assert [(row["new"], row["new_trials"]) for row in rows if row["metric"] == "step_s"] == [(1.0, 2)]


def test_missing_points_and_changed_versions_are_named(compared):
    text = compared([point(1), point(2)], [point(1, torch_version="2.14.0"), point(4)], code=0)
    assert "Missing from NEW: batch_size=2" in text
    assert "1 added" in text
    assert "torch 2.13.0 -> 2.14.0" in text


def test_it_fails_when_nothing_pairs(compared):
    assert "No value of steps is in both: 5 -> 9" in compared([point(1)], [point(1, params={"steps": 9})], code=1)


def test_a_new_parameter_pairs_at_its_default(compared):
    default = point(1, params={"fused": False}) | {"trial_id": point(1)["trial_id"]}
    text = compared([point(1)], [default, point(1, params={"fused": True}, peak_allocated_bytes=9 * GIB)], code=0)
    assert "1 added, 1 same" in text


def test_a_search_that_finds_less_is_a_regression(compared):
    base, new = [point(1), point(8), point(9, status="oom")], [point(1), point(6), point(7, status="oom")]
    text = compared(base, new, code=1, searches=([search({}, base[1], 8)], [search({}, new[1], 6)]))
    assert "largest 8 -> 6" in text
    assert "Missing" not in text


def test_a_prediction_gets_its_error_in_either_order(tmp_path):
    guessed = {"source": "predicted", "step_s": None, "gpu_name": "l4", "params": {"card": "l4"}}
    guesses = [point(1, **guessed), point(2, **guessed, peak_allocated_bytes=GIB * 5 // 4)]
    guesses.append(point(1, **guessed | {"params": {"card": "l40s"}}))
    predicted, measured = folder_of(tmp_path / "p", guesses), folder_of(tmp_path / "m", [point(1), point(2)])
    both = folder_of(tmp_path / "b", [*guesses, point(1), point(2)])
    for folders in ((predicted, measured), (measured, predicted), (both, both)):
        done = invoke("compare", *folders)
        assert done.exit_code == 0
        assert "1 of 2 exact; error 12.50% in the median, 25.00% at worst" in " ".join(done.stdout.split())
        assert "+25.0%" in done.stdout


def test_a_bad_tolerance_is_refused(tmp_path):
    done = invoke("compare", tmp_path, tmp_path, "--time-tolerance", "5")
    assert (done.exit_code, "write it as 5%" in done.stderr) == (2, True)


def failure_rate(sigma, slowdown, runs=500):
    """How often a 20-point sweep with three repeats fails against another run of itself, slowed at one point."""
    row, draw, failures = results_of([point(1)]).trials.row(0, named=True), random.Random(0), 0
    sides = [[[dict(row) for _ in range(3)] for _ in ("base", "new")] for _ in range(20)]
    for _ in range(runs):
        slowed = draw.randrange(20)
        for size, (base, new) in enumerate(sides):
            for rows, factor in ((base, 1), (new, 1 + slowdown * (size == slowed))):
                for row in rows:
                    row["step_s"] = (1 + size) * factor * draw.lognormvariate(0, sigma)
        findings, _ = judge_times([Pair({}, *pair) for pair in sides], 0.10)
        failures += any(finding.verdict == "regression" for finding in findings)
    print(f"noise {sigma:.0%}, slowdown {slowdown:.0%}: {failures} of {runs} comparisons fail")
    return failures / runs


@pytest.mark.parametrize("sigma", [0.03, 0.10])
def test_simulated_noise_rarely_fails(sigma):
    assert failure_rate(sigma, 0) < 0.05


@pytest.mark.parametrize(("sigma", "slowdown"), [(0.03, 0.2), (0.10, 0.7)])
def test_a_simulated_slowdown_is_caught(sigma, slowdown):
    assert failure_rate(sigma, slowdown) > 0.95
