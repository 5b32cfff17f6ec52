"""Predicted times: against real GPUs, and in how the host's clock and the device's meet."""

import dataclasses
import json
from pathlib import Path

import one_process
import pytest
import reference_points
import times
import torch
from folders import GIB, folder_of, results_of, trial
from support import invoke, predicted_script, rows, trial_of, vramsweep, write

import orchestrator
from orchestrator.analysis import gates
from orchestrator.errors import InputError
from orchestrator.executors import calibrations
from orchestrator.prediction.timing import products, rates
from orchestrator.prediction.timing.published import PUBLISHED
from orchestrator.prediction.timing.work import UNRULED, work_of
from orchestrator.protocol.cards import CARDS, is_really, known_card
from orchestrator.sweep.expect import Gate

SHIPPED = json.loads(Path(rates.__file__).with_name("h100.json").read_text())
TASKS = """
    import time, torch

    def work(trial, side: int = 8, count: int = 100, tiny: int = 0, waits: bool = False, multiplies: bool = True):
        x, y = (torch.ones(n, n, dtype=torch.bfloat16, device=trial.device) for n in (side, 2))

        def step():
            with torch.no_grad():
                for _ in range(count):
                    x @ x if multiplies else x + x
                if waits:
                    y.sum().item()
                for _ in range(tiny):
                    y + y

        began = time.perf_counter()
        timing = trial.measure(step)
        return {"calls_per_s": timing.rate(count), "step_ms": round(timing.step_s * 1e3, 3),
                "own_s": time.perf_counter() - began}

    def unmarked(trial):
        x = torch.ones(8, 8, device=trial.device)
        return {"throughput": trial.measure(lambda: x @ x).rate(8), "side": 8}

    def wide_sum(trial, out_dtype: bool):
        x = torch.ones(4096, 4096, dtype=torch.bfloat16, device=trial.device)
        options = {"out_dtype": torch.float32} if out_dtype else {}
        trial.measure(lambda: torch.addmm(x, x, x, **options))

    def uneven(trial, sides: str):
        inputs = iter([torch.ones(n, n, device=trial.device) for n in map(int, sides.split())])

        def step():
            x = next(inputs)
            x + x
            for _ in range(500):
                x[:1, :1] + 1

        trial.measure(step)

    def quiet(trial):
        x = torch.ones(4096, 4096, device=trial.device)
        trial.measure(lambda: x @ x)
"""


@pytest.fixture
def work(here):
    write("t.py", TASKS)

    def predict(**params):
        row = trial_of("t.py:work", predict=True, **{"card": "h100"} | params).columns
        assert row["status"] == "ok", row["error"]
        return row

    return predict


def sample():
    """For each model one point, each of another kind than the last."""
    by_model = {}
    for point in reference_points.read(times.FILE):
        by_model.setdefault(point["model"], []).append(point)
    return [points[number * 3 % len(points)] for number, points in enumerate(by_model.values())]


@pytest.mark.parametrize("point", sample(), ids=lambda point: reference_points.label(times.params(point)))
def test_a_step_takes_what_it_took_on_the_card(point, tmp_path):
    row = trial_of(predict=True, **reference_points.case(times.params(point), tmp_path)).columns
    for name, error in times.errors_of(point, row).items():
        assert abs(error) <= times.LIMITS.get((point["card"], name), (1, 1))[1], name
    assert row["warnings"] is None


LORA = {"task": "train", "method": "lora", "batch_size": 2, "seq_len": 1024}


@pytest.mark.parametrize(
    ("point", "on_an_h200"),
    [
        (LORA | {"quantization": "nf4"}, 0.05442),
        (LORA | {"quantization": "int8"}, 0.06749),
        ({"task": "train", "seq_len": 1024, "optimizer": "adamw-8bit"}, 0.04400),
    ],
    ids=["nf4", "int8", "adamw-8bit"],
)
def test_the_kernels_of_bitsandbytes_take_what_they_took_on_the_card(point, on_an_h200):
    row = trial_of(predict=True, model="qwen3-0.6b", card="h200", **point).columns
    assert row["device_s"] == pytest.approx(on_an_h200, rel=0.1)
    assert ("the time of int8 depends" in (row["warnings"] or "")) == (point.get("quantization") == "int8")


def test_the_slower_of_host_and_device_sets_the_step(work):
    small, slow_host = work(), work(launch_s=15e-6)
    assert small["bound"] == "host" and small["device_s"] < small["step_s"] / 4
    assert slow_host["step_s"] == pytest.approx(2 * small["step_s"], rel=0.01)
    assert slow_host["device_s"] == small["device_s"]
    product, total = work(side=8192), work(side=8192, multiplies=False)
    assert (product["bound"], total["bound"]) == ("compute", "memory")
    assert product["step_s"] == pytest.approx(product["device_s"], rel=0.01)
    assert 0.6 < 100 * 2 * 8192**3 / product["device_s"] / 989e12 < 0.85  # of the nominal rate
    assert 0.8 < 100 * 3 * 2 * 8192**2 / total["device_s"] / 3352e9 < 1


def test_device_s_is_the_median_of_steps_that_differ(here):
    write("t.py", TASKS)
    uneven, even = (
        trial_of("t.py:uneven", predict=True, warmup=2, steps=3, sides=sides).columns
        for sides in ("8 8 8192 4096 8", "4096 " * 5)
    )
    assert uneven["bound"] == "host"
    assert uneven["device_s"] == even["device_s"]


def microseconds(op, *args, **kwargs):
    made = op(*args, **kwargs)
    (kernel,) = work_of(op, op._opname, args, kwargs, list(args), [made]).kernels
    return rates.Rates("h200", None).seconds(kernel)[0] * 1e6


@pytest.mark.parametrize(
    ("source", "target", "on_an_h200"),
    [("bfloat16", "float16", 64.1), ("float16", "bfloat16", 64.5)],
)
def test_most_conversions_take_the_slow_kernel(source, target, on_an_h200):
    x = torch.empty(4096, 5632, dtype=getattr(torch, source), device="meta")
    taken = microseconds(torch.ops.aten._to_copy.default, x, dtype=getattr(torch, target))
    assert taken == pytest.approx(on_an_h200, rel=0.1)


def test_the_host_runs_ahead_unless_it_waits_for_a_value(work):
    large, ahead, waiting = work(side=4096), work(side=4096, tiny=1000), work(side=4096, tiny=1000, waits=True)
    alone = work(count=0, tiny=1000)
    assert ahead["step_s"] < large["step_s"] + alone["step_s"] / 3
    assert waiting["step_s"] == pytest.approx(large["step_s"] + alone["step_s"], rel=0.02)


def test_a_task_keeps_what_it_makes_of_its_timing_and_loses_its_own_clock(work):
    row = work()
    assert row["calls_per_s"] == pytest.approx(100 / row["step_s"])
    assert row["step_ms"] == round(row["step_s"] * 1e3, 3)
    assert row["own_s"] is None and row["load_s"] is None


def test_a_rate_whose_name_hides_that_it_is_one_stays_null_for_gates(here):
    row = trial_of(f"{write('t.py', TASKS)}:unmarked", predict=True).columns
    assert (row["throughput"], row["side"]) == (None, 8)
    assert "throughput left null" in row["warnings"]


def test_a_product_with_a_wider_result_is_timed_as_a_product(here):
    plain, wide = (trial_of(f"{write('t.py', TASKS)}:wide_sum", predict=True, out_dtype=each) for each in (False, True))
    assert wide.columns["device_s"] == plain.columns["device_s"] > 0


def test_an_overload_that_its_rule_does_not_fit_is_costed_by_its_bytes():
    x = torch.ones(8, 8)
    (kernel,) = work_of(torch.ops.aten.mm.default, "mm", (x,), {}, [x], [x]).kernels
    assert (kernel.table, kernel.bytes) == (UNRULED, 2 * x.nbytes)


def test_each_card_has_its_own_times_and_caveat_from_a_shared_trace(here):
    write("t.py", TASKS)
    found = {row["card"]: row for row in rows("predict", "t.py:quiet", "card=l40s,rtx-3060,h100,mine:20GiB:l40s")}
    assert len({row["started_at"] for row in found.values()}) < 4
    assert found["rtx-3060"]["step_s"] > 5 * found["l40s"]["step_s"] == 5 * found["mine:20480MiB:l40s"]["step_s"]
    assert found["h100"]["warnings"] is None
    for card in ("l40s", "rtx-3060"):
        said = found[card]["warnings"]
        assert said.count("unverified") == 1 and f"times on {card} are unverified" in said and "30%" in said
    shown = invoke("show", "results/quiet").stdout
    assert shown.count("≈") == 5 and "≈ the time is predicted" in shown
    assert "A step takes ≈" in invoke("show", "results/quiet", found["h100"]["trial_id"]).stdout
    assert "times are predicted" in invoke("query", "results/quiet", "select max(step_s) step_s from trials").stderr


def test_a_triton_kernel_is_costed_by_its_bytes_and_the_row_gives_its_share(here):
    source = """
        import torch, triton, triton.language as tl

        @triton.jit
        def copy(source, target):
            tl.store(target, tl.load(source))

        weight = torch.ones(8, device="cuda", requires_grad=True)
        optimizer, x = torch.optim.SGD([weight], 0.1), torch.ones(2**30, device="cuda")
        for _ in range(9):
            copy[(1,)](x, torch.empty_like(x))
            x.neg()
            weight.sum().backward()
            optimizer.step()
    """
    row = predicted_script(source, card="h100").columns
    assert 0.8 < 4 * 4 * 2**30 / row["device_s"] / 3352e9 < 1
    assert "50% of the step's time is work that was costed by its bytes alone" in row["warnings"]


def test_collectives_take_the_links_time_and_ddp_hides_them_behind_backward():
    def step(**params):
        job = {"model": "tinyllama-1.1b-chat", "config": {"num_hidden_layers": 6}, "card": "l40s", "seq_len": 2048}
        return trial_of("train", predict=True, **job | params).columns

    alone, together = step(batch_size=4), step(batch_size=4, world_size=4, parallel="ddp")
    sent = 2 * 3 / 4 * 2 * together["total_parameters"]
    assert 0 < together["step_s"] - alone["step_s"] < 0.6 * sent / (0.8 * 24e9)
    assert "communication is unverified" in together["warnings"] and "communication" not in alone["warnings"]
    idle = step(seq_len=16, world_size=4, parallel="ddp")
    assert idle["bound"] == "communication" and idle["step_s"] > sent / 24e9


def test_a_table_is_interpolated_level_below_and_growing_above():
    axes, values = [[1, 4], [10, 1000]], [2.0, 200.0, 8.0, 800.0]
    found = [rates.look_up(axes, values, at) for at in ((4, 10), (2, 100), (0.1, 1), (16, 1000))]
    assert found == pytest.approx([8, 40, 2, 3200])


@pytest.mark.parametrize("card", CARDS)
def test_no_card_is_faster_than_its_published_rates_or_far_below_them(card):
    half = torch.empty(0, dtype=torch.float16)
    large, thin = (rates.Rates(card, None).seconds(products.product(half, m, 8192, 8192))[0] for m in (8192, 1))
    assert 0.5 < 2 * 8192**3 / large / (PUBLISHED[card].half * 1e12) < 1
    assert 0.6 < 2 * 8192**2 / thin / (CARDS[card].bandwidth_gb_per_s * 1e9) < 1


@pytest.fixture
def calibration(here, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(here / "config"))
    return calibrations.path_for("l4")


def test_the_users_own_calibration_is_used_and_no_row_from_before_it_is_reused(calibration):
    write("t.py", TASKS)
    words = ("predict", "t.py:work", "card=l4,h100", "side=8,4096")
    before = rows(*words)
    write(calibration, json.dumps(SHIPPED | {"launch_s": 15e-6}))
    after = rows(*words)
    assert [old["row_id"] == new["row_id"] for old, new in zip(before, after, strict=True)] == [0, 0, 1, 1]
    assert after[0]["step_s"] == pytest.approx(2 * before[0]["step_s"], rel=0.01)
    assert after[1]["device_s"] == after[3]["device_s"] < before[1]["device_s"]
    assert after[0]["warnings"] == "the times are from your own calibration of l4"


def test_a_kernel_that_the_calibration_lacks_goes_by_published_rates(calibration):
    write(calibration, json.dumps(SHIPPED))
    own, kernel = calibrations.read(CARDS)["l4"], products.product(torch.empty(0), 4096, 4096, 4096)
    table = own.tables["product4"]
    blank = dataclasses.replace(own, tables={"product4": table | {"microseconds": [None] * len(table["microseconds"])}})
    assert rates.Rates("l4", blank).seconds(kernel) == rates.Rates("l4", None).seconds(kernel)
    assert rates.Rates("l4", own).seconds(kernel) < rates.Rates("l4", None).seconds(kernel)


@pytest.mark.parametrize("text", ["", "[]", '{"launch_s": 1e-5}'])
def test_a_damaged_calibration_is_named(calibration, text):
    write(calibration, text)
    with pytest.raises(InputError, match=r"l4\.json: no calibration"):
        calibrations.read(CARDS)


def test_calibrating_needs_a_gpu_and_a_known_card(calibration):
    assert "needs a GPU" in invoke("calibrate").stderr
    assert "did you mean 'h100'" in invoke("calibrate", "--card", "h10").stderr
    assert known_card("NVIDIA H100 80GB HBM3", 81_559 * 2**20) == "h100"
    assert known_card("NVIDIA H100 PCIe", 81_559 * 2**20) == "h100-pcie"
    assert known_card("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 10 * GIB) is None


@pytest.mark.parametrize(
    ("card", "itself", "another"),
    [
        ("h100", "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe"),
        ("h200", "NVIDIA H200", "NVIDIA H200 NVL"),
        ("t4", "Tesla T4", None),
        ("a100-40gb", "NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB"),
        ("a100-40gb", "NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-40GB MIG 7g.40gb"),
        ("rtx-4070", "NVIDIA GeForce RTX 4070", "NVIDIA GeForce RTX 4070 Ti"),
        ("rtx-5070-ti", "NVIDIA GeForce RTX 5070 Ti", "NVIDIA GeForce RTX 5070 Ti Laptop GPU"),
    ],
)
def test_a_variant_is_not_the_card_itself(card, itself, another):
    for total in (CARDS[card].total_bytes, None):
        assert is_really(card, itself, total) and not is_really(card, another, total)


@pytest.mark.gpu
def test_calibrating_times_every_table_and_verifies_the_real_card(calibration):
    stdout = vramsweep("calibrate", "--card", "l4").stdout
    (path,) = calibration.parent.glob("*.torch-*.json")
    stored = json.loads(path.read_text())
    assert len(stored["compared"]) + len(stored["skipped"]) == 12 and "lora" in stored["compared"], stdout
    write("t.py", TASKS)
    prediction = vramsweep("predict", "t.py:work", "side=8", f"card={stored['card']}").stdout
    assert "is verified here, within" in " ".join(prediction.split())
    own = calibrations.read(CARDS)["l4"]
    assert own.tables.keys() == SHIPPED["tables"].keys()
    assert all(own.tables["stream2"]["microseconds"]) and 1e-6 < own.launch_s < 1e-4


def test_launch_s_stays_a_tasks_own_and_is_said_to_steer_no_measurement(here):
    write("own.py", "def task(trial, launch_s: float = 3): return {'twice': 2 * launch_s}")
    assert trial_of("own.py:task", predict=True, launch_s=5).columns["twice"] == 10
    write("t.py", TASKS)
    one_process.run("t.py:work", "launch_s=1e-5")
    assert "launch_s only steers predictions" in orchestrator.load("out")["warnings"][0]


def predicted(step_s, **params):
    figures = {"peak_allocated_bytes": GIB, "step_s": step_s, "tokens_per_s": step_s and 100 / step_s}
    return trial({"card": "l4"} | params, [{"stage": "a", "seconds": step_s}], source="predicted", **figures)


@pytest.mark.parametrize(
    "gate", [{"metric": "step_s", "high": 2}, {"metric": "tokens_per_s", "low": 1}, {"metric": "seconds", "high": 2}]
)
def test_a_gate_sees_predicted_times_only_if_it_asks_for_them(gate):
    gate = gate | {"table": "stages" if gate["metric"] == "seconds" else "trials"}
    blind, asking = gates.judge(
        [Gate(**gate, where={}), Gate(**gate, where={"source": ["predicted"]})], results_of([predicted(1.0)])
    )
    assert not blind.passed and "where: {source: predicted}" in blind.note
    assert asking.passed


def test_predicted_times_fail_a_comparison_only_with_a_typed_tolerance(tmp_path):
    old, slower, timeless = (folder_of(tmp_path / str(each), [predicted(each)]) for each in (1.0, 1.12, None))
    unasked = invoke("compare", old, slower)
    assert unasked.exit_code == 0 and "+12.0%" in unasked.stdout and "1 same" in unasked.stdout
    assert invoke("compare", old, slower, "--time-tolerance", "10%").exit_code == 1
    assert invoke("compare", old, slower, "--time-tolerance", "15%").exit_code == 0
    assert "1 same" in invoke("compare", timeless, slower).stdout
    assert "regression" not in orchestrator.compare(old, slower)["verdict"]
    assert "regression" in orchestrator.compare(old, slower, time_tolerance="10%")["verdict"]


def test_a_predicted_time_gets_its_error_only_against_its_own_card(tmp_path):
    guess = folder_of(tmp_path / "guess", [predicted(1.0, launch_s=1e-5)])
    figures = {"peak_allocated_bytes": GIB, "step_s": 2.0}
    real = folder_of(tmp_path / "real", [trial({}, **figures)])
    for folders in ((guess, real), (real, guess)):
        done = invoke("compare", *folders, "--time-tolerance", "1%")
        assert done.exit_code == 0 and "-50.0%" in done.stdout and "step_s: 1 point; error 50.00%" in done.stdout
    other = folder_of(tmp_path / "other", [trial({"card": "l4"}, gpu_name="NVIDIA H200", **figures)])
    said = " ".join(invoke("compare", guess, other).stdout.split())
    assert "50" not in said and "they were measured on NVIDIA H200, and predicted for l4" in said
