"""The plan's search, against a made-up card whose every answer is known."""

import math
from dataclasses import dataclass, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import point_of, write

from orchestrator import InputError
from orchestrator.analysis.plans import ran_on_its_card, rank_measured
from orchestrator.protocol.columns import Columns
from orchestrator.protocol.messages import StageFigures
from orchestrator.protocol.results import TrialResult
from orchestrator.protocol.status import Status
from orchestrator.search.plan import PlanSearch, hourly_price
from orchestrator.search.plan_choice import judge
from orchestrator.search.plan_space import spaces_of
from orchestrator.sweep.load import load_sweep
from orchestrator.sweep.wishes import read_wishes
from orchestrator.units import GIB, MIB


@dataclass
class Hardware:
    weights: float = 15  # GiB
    activations: float = 3  # GiB an example
    logits: float = 2
    example_s: float = 0.1
    host_s: float = 0.3
    update_s: float = 0.05
    chunked_costs: float = 1.04
    can_chunk: bool = True

    def __call__(self, point):
        p, ranks = point.params, point.world_size or 1
        chunked, foreach, batch = p["loss"] == "chunked", p["optimizer"] == "adamw", p["batch_size"]
        if chunked and not self.can_chunk:
            return TrialResult(Columns(status=Status.SKIPPED, error="no decoder"))
        weights = self.weights / (ranks if p["parallel"] == "fsdp" else 1) / (4 if p["quantization"] == "nf4" else 1)
        example = self.activations / (8 if p["checkpointing"] else 1) + (0 if chunked else self.logits)
        peak = int((weights + 0.2 * foreach + example * batch * p["seq_len"] / 512) * GIB)
        if peak > point.cap:
            return TrialResult(Columns(status=Status.OOM))
        slower = (1.33 if p["checkpointing"] else 1) * (self.chunked_costs if chunked else 1)
        slower *= (1.1 if p["parallel"] == "fsdp" else 1) * (0.5 if p["card"] in ("h100", "h200", "b200") else 1)
        update = self.update_s * (2 if foreach else 1)
        step = max(self.host_s, self.example_s * batch) * slower * p["accumulation"] + update
        columns = Columns(status=Status.OK, source="predicted", step_s=step, peak_reserved_bytes=peak)
        columns.weights_bytes = int(weights * GIB)
        rate = batch * p["accumulation"] * ranks * p["seq_len"] / step
        return TrialResult(columns, {"tokens_per_s": rate}, [StageFigures("optimizer", update, None, None)])


def search(grid, hardware=None, exclude=(), **wishes):
    """The finished search, and the points that it asked for."""
    sweep = load_sweep({"task": "train", "grid": {"model": "toy-llama"} | grid, "exclude": list(exclude)})
    wishes, asked = read_wishes(wishes), []
    found = PlanSearch(spaces_of(sweep, wishes.global_batch)[0], wishes)
    while request := found.ask():
        asked.append(request.point)
        found.tell(request.point, (hardware or Hardware())(request.point))
    assert found.done
    return found, asked


def best_of_all(found, hardware, **wishes):
    ((space, _),) = found.by_space
    rates = [0]
    for variant in space.variants:
        for rung in range(len(space.rungs)):
            point = space.point(variant, rung)
            if not (choice := judge(point, hardware(point), read_wishes(wishes))).will_do:
                break
            rates.append(choice.rate)
    return max(rates)


@given(
    st.builds(
        Hardware,
        weights=st.floats(1, 22),
        activations=st.floats(0.05, 30),
        logits=st.floats(0.01, 6),
        example_s=st.floats(0.002, 0.5),
        host_s=st.floats(0.01, 0.5),
        update_s=st.floats(0.001, 0.2),
        chunked_costs=st.floats(0.95, 1.3),
        can_chunk=st.booleans(),
    ),
    st.sampled_from([{}, {"global_batch": 48}, {"max_latency": 1}]),
)
def test_a_few_probes_come_within_two_percent_of_trying_everything(hardware, wishes):
    found, asked = search({"card": "rtx-4090"}, hardware, top=1, **wishes)
    best = best_of_all(found, hardware, **wishes)
    assert (found.best[0].rate if found.best else 0) >= 0.98 * best
    assert len(asked) <= 32


def test_only_what_leaves_the_result_the_same_is_varied_unasked():
    _, asked = search({"card": "l40s", "world_size": [1, 2]})
    varied = {name for point in asked for name in point.given} - {"model", "card", "world_size"}
    assert varied == {"batch_size", "checkpointing", "loss", "optimizer", "parallel"}
    assert {point.value("optimizer") for point in asked} == {"adamw", "adamw-fused"}
    assert {point.value("parallel") for point in asked if point.world_size == 1} == {None}


def test_a_given_name_keeps_exactly_its_values_even_the_default():
    grid = {"card": "l40s", "checkpointing": False, "batch_size": [1, 3, 5], "optimizer": "adamw-8bit"}
    found, asked = search(grid, exclude=[{"loss": "chunked"}])
    assert {(p.value("checkpointing"), p.value("optimizer"), p.value("loss")) for p in asked} == {
        (False, "adamw-8bit", "full")
    }
    assert {point.value("batch_size") for point in asked} <= {1, 3, 5}
    assert found.best[0].point.value("batch_size") == 5


def test_headroom_is_left_free():
    grid = {"memory_limit": "25GiB", "checkpointing": False, "loss": "full", "optimizer": "adamw-fused"}
    batches = [search(grid, headroom=share)[0].best[0].point.value("batch_size") for share in ("0", "5%")]
    assert batches == [2, 1]


def test_a_global_batch_is_kept_and_only_the_finalists_run_all_of_it():
    found, asked = search({"card": "l40s", "world_size": 2}, global_batch=96, top=2)
    for choice in found.best:
        assert choice.point.value("batch_size") * choice.point.value("accumulation") * 2 == 96
        assert choice.point.trial_id in {point.trial_id for point in asked} and not choice.is_estimate
    assert sum(point.value("accumulation") > 2 for point in asked) == 2
    with pytest.raises(InputError, match="no setting makes"):
        search({"card": "l40s", "world_size": 2}, global_batch=7)


def test_cost_counts_every_gpu_and_each_listed_combination_is_shown():
    grid, price = {"card": ["l40s", "h100"], "world_size": [1, 4]}, {"l40s": 1, "h100": 3}

    def order(**wishes):
        return [(c.point.value("card"), c.point.world_size) for c in search(grid, price=price, **wishes)[0].best]

    assert order()[0] == ("h100", 4) and len(set(order())) == 4
    unsharded = search(grid | {"parallel": "fsdp-no-reshard"}, price=price, by="cost")[0].best
    alone, spread = (next(c for c in unsharded if c.point.world_size == n) for n in (1, 4))
    assert alone.point.value("card") == "l40s" and spread.rate == pytest.approx(4 * alone.rate)
    assert hourly_price(spread.point, read_wishes({"price": price})) == 4
    assert len(order(top=2)) == 2


def test_when_nothing_fits_the_nearest_and_the_mildest_changes_are_found():
    found, _ = search({"card": ["rtx-3060", "rtx-4090"], "seq_len": 4096}, Hardware(weights=20, activations=8))
    nearest = found.shortfall.nearest
    assert not found.best and nearest.point.value("card") == "rtx-4090"
    assert nearest.result.columns.peak_reserved_bytes == 28 * GIB
    assert [remedy.changes for remedy in found.shortfall.remedies] == [
        {"quantization": "nf4"},
        {"seq_len": 512},
        {"world_size": 2, "parallel": "fsdp"},
        {"card": "rtx-5090"},
    ]


def test_a_given_batch_is_halved_as_far_as_it_takes():
    found, _ = search({"card": "rtx-4090", "batch_size": 4096})
    assert {"batch_size": 16} in [remedy.changes for remedy in found.shortfall.remedies]


def test_a_faster_card_is_a_remedy_for_a_limit_on_time():
    found, _ = search({"card": "l40s"}, max_latency=0.25, hardware=Hardware(host_s=0.25))
    assert [remedy.changes for remedy in found.shortfall.remedies] == [{"card": "h100"}]


def test_a_card_that_was_emulated_is_not_ranked_by_its_price():
    wishes = {"by": "cost", "price": {"l40s": 0.1, "h100": 3}}
    predicted = search({"card": ["l40s", "h100"]}, **wishes)[0].best

    def on(name, mib):
        gpu = {"source": "measured", "gpu_name": name, "gpu_total_bytes": mib * MIB}
        return [replace(c, result=replace(c.result, columns=replace(c.result.columns, **gpu))) for c in predicted]

    measured = on("NVIDIA H100 80GB HBM3", 81_559)
    assert {c.point.value("card") for c in measured if ran_on_its_card(c)} == {"h100"}
    assert not any(map(ran_on_its_card, on("NVIDIA H100 PCIe", 81_008)))
    assert predicted[0].point.value("card") == "l40s"
    assert math.isclose(rank_measured(measured, read_wishes(wishes))[0].rate, max(c.rate for c in predicted))


@pytest.mark.parametrize(
    ("given", "metrics", "expected"),
    [
        ({"batch": 4, "grad_acc": 3, "world_size": 2}, {}, ("samples_per_s", 48)),
        ({"batch_size": 128, "micro_batch_size": 4}, {}, ("samples_per_s", 256)),
        ({"global_batch_size": 64, "accum": 4, "world_size": 2}, {}, ("samples_per_s", 128)),
        ({"batch": 4}, {"it_per_s": 2.0}, ("samples_per_s", 8)),
        ({"batch": 4}, {"steps_per_s": 2.0, "images_per_s": 80.0}, ("images_per_s", 80)),
        ({"n": 4, "world_size": 2}, {}, ("steps_per_s", 2)),
    ],
)
def test_the_speed_counts_each_example_of_a_step_once(here, given, metrics, expected):
    write("train.py", "")
    args = " ".join(f"{{{name}}}" for name in given if name != "world_size")
    point = point_of("script", script="train.py", args=args, card="l4", **given)
    choice = judge(point, TrialResult(Columns(status=Status.OK, step_s=0.5), metrics), read_wishes({}))
    assert (choice.rate_name, choice.rate) == expected
