"""Replayed tokens, batches and steps give to the byte what traced ones give, and take as long."""

import json
import random
from collections import Counter

import pytest
from reference_points import FIGURES
from support import DATA, predicted_script, trial_of

from orchestrator.prediction.allocator.caching import Allocator
from orchestrator.prediction.allocator.expandable import ExpandableAllocator
from orchestrator.prediction.allocator.ledger import Ledger
from orchestrator.prediction.allocator.passes import ALLOCATE, FREE_OWN, FREE_PREVIOUS, Pass, Script
from orchestrator.protocol.columns import BREAKDOWN
from orchestrator.units import MIB

TASKS = DATA / "predicted_tasks.py"
ONE_LAYER = {"num_hidden_layers": 1}


def figures(outcome):
    assert outcome.status == "ok", outcome.columns["error"]
    stages = {name: stage | {"seconds": None} for name, stage in outcome.stages.items()}
    return [outcome.columns[name] for name in (*FIGURES, *BREAKDOWN, "peak_stage")], stages


def times(outcome):
    seconds = [stage["seconds"] or 0 for stage in outcome.stages.values()]
    return [*seconds, outcome.columns["step_s"] or 0, outcome.columns["device_s"] or 0]


def groups(outcome):
    """The bytes of each, without its line: a user's own line stands for those of the built-in task."""
    sizes = Counter()
    for group in outcome.allocations.groups:
        sizes[group.kind, group.module, group.shape, group.dtype] += group.bytes
    return sizes


def as_a_users_task(name, preset, settings, **params):
    return trial_of(
        f"{TASKS}:built_in", predict=True, name=name, preset=preset, settings=json.dumps(settings), **params
    )


@pytest.mark.parametrize(
    ("preset", "card", "settings"),
    [
        ("qwen3-0.6b", None, {"seq_len": 490}),
        ("llama-3.1-8b", "rtx-4090", {"seq_len": 490}),
        ("smollm2-135m", "t4", {"batch_size": 64, "seq_len": 4, "dtype": "float16"}),
        ("gemma-3-1b-it", None, {"batch_size": 4, "seq_len": 30, "config": ONE_LAYER | {"sliding_window": 61}}),
        ("tinyllama-1.1b-chat", None, {"batch_size": 32, "seq_len": 40, "attention": "eager"}),
    ],
    ids=["cuDNN starts to split", "flash splits further", "small blocks turn large", "a window fills", "eager"],
)
def test_leaps_make_every_request_that_tracing_makes(preset, card, settings):
    settings = {"new_tokens": 60, "config": ONE_LAYER} | settings
    steps = {"warmup": 0, "steps": 1} | ({"card": card} if card else {})
    leaping, tracing = (
        as_a_users_task("generate", preset, settings, trace_all=each, **steps) for each in (False, True)
    )
    assert figures(leaping) == figures(tracing)
    assert times(leaping) == pytest.approx(times(tracing), rel=0.02)
    assert leaping.metrics["digest"] == tracing.metrics["digest"]
    assert leaping.metrics["traced_share"] < 0.8 < tracing.metrics["traced_share"]


def generations(**params):
    """The metrics of one that may leap, which must equal in every figure one that may not."""
    leaping, tracing = (
        trial_of(f"{TASKS}:generation", predict=True, trace_all=each, **params) for each in (False, True)
    )
    assert figures(leaping) == figures(tracing)
    assert leaping.metrics | {"traced_share": 1} == tracing.metrics
    return leaping.metrics


def test_a_generation_follows_an_allocator_setting_that_the_script_makes(here):
    source = """
        import os, torch, transformers as t

        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
        config = t.LlamaConfig(hidden_size=256, intermediate_size=256, num_hidden_layers=1, eos_token_id=None)
        ids = torch.ones(64, 4, dtype=torch.long, device="cuda")
        t.LlamaForCausalLM(config).cuda().generate(ids, max_new_tokens=200)
    """
    inside, outside = (
        figures(predicted_script(source, env=env))[0]
        for env in ({}, {"PYTORCH_ALLOC_CONF": "expandable_segments:True"})
    )
    assert inside == outside


def test_leaping_over_tokens_gives_what_tracing_each_does():
    metrics = generations()
    assert metrics["length"] == 80
    assert metrics["traced_share"] < 0.5


@pytest.mark.parametrize("habit", ["processor", "hook", "forward"])
def test_code_of_the_users_sees_every_token(habit):
    metrics = generations(habit=habit)
    assert (metrics["length"], metrics["calls"], metrics["traced_share"]) == (80, 78, 1)


def test_a_task_that_catches_an_oom_finds_its_cache_as_it_was_then():
    metrics = generations(batch_size=512, memory_limit="350MiB", for_torch="2.11")  # the limit includes its workspace
    assert metrics["length"] is None
    assert 30 < metrics["cached"] < 76
    assert metrics["traced_share"] < 0.8


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("generate", {"batch_size": 16, "seq_len": 8, "new_tokens": 30}),
        *(("train", {"seq_len": 16, "optimizer": name}) for name in ("adamw", "sgd", "adafactor", "adamw-8bit")),
    ],
    ids=["generate", "adamw", "sgd", "adafactor", "adamw-8bit"],
)
def test_a_first_step_shows_what_later_ones_do(task, settings):
    settings, steps = settings | {"config": ONE_LAYER}, {"warmup": 2, "steps": 1}
    replayed = trial_of(task, predict=True, model="smollm2-135m", **settings, **steps)
    traced = as_a_users_task(task, "smollm2-135m", settings, **steps)
    assert figures(replayed) == figures(traced)
    # Only its first update copies bitsandbytes' two code tables to the GPU, but a replay pays for that each time.
    assert times(replayed) == pytest.approx(times(traced), rel=0.03, abs=1e-4 * ("8bit" in str(settings)))


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({}, {}),
        ({"method": "lora", "lora_dropout": 0.1, "checkpointing": True, "loss": "chunked"}, {}),
        ({"dtype": "float32", "autocast": "float16"}, {}),
        ({"parallel": "ddp"}, {"world_size": 2}),
        ({"parallel": "fsdp"}, {"world_size": 4}),
    ],
    ids=["full", "lora", "float16", "ddp", "fsdp"],
)
def test_replayed_batches_give_what_traced_ones_do(settings, ranks):
    settings = settings | {"config": ONE_LAYER, "seq_len": 700, "accumulation": 6}
    common = {"warmup": 2, "steps": 2} | ranks
    replayed = trial_of("train", predict=True, model="smollm2-135m", **settings, **common)
    traced = as_a_users_task("train", "smollm2-135m", settings, **common)
    assert figures(replayed) == figures(traced)
    assert times(replayed) == pytest.approx(times(traced), rel=0.01)
    assert groups(replayed) == groups(traced)
    assert replayed.allocations.step == traced.allocations.step


def test_batches_that_the_allocator_no_longer_gets_still_take_their_time():
    settings, steps = {"config": ONE_LAYER, "seq_len": 700}, {"warmup": 2, "steps": 1}
    few = as_a_users_task("train", "smollm2-135m", settings | {"accumulation": 6}, **steps)
    many = trial_of("train", predict=True, model="smollm2-135m", accumulation=3000, **settings, **steps)
    assert figures(many) == figures(few)
    update, (few_s, many_s) = few.stages["optimizer"]["seconds"], (each.columns["step_s"] for each in (few, many))
    assert many_s - update == pytest.approx((few_s - update) * 500, rel=0.03)


def random_script(chance):
    """Six layers, each of which replaces what it carries (size 0) and has temporaries (sizes 1 to 5)."""
    layer, live = [], []
    for number in range(40):
        layer.append((ALLOCATE, number, chance.randint(1, 5) if number % 20 else 1))
        live.append(layer[-1])
        while live and (number == 39 or chance.random() < 0.45):
            layer.append((FREE_OWN, *live.pop(chance.randrange(len(live)))[1:]))
    steps = []
    for index in range(6):
        own = [(kind, 6 + 40 * index + number, position) for kind, number, position in layer]
        steps += [*own[:50], (ALLOCATE, index, 0), (FREE_PREVIOUS, index, 0), *own[50:]]
    return Script(steps, 246, 246, [0] * 6, {})


@pytest.mark.parametrize("kind", [Allocator, ExpandableAllocator])
@pytest.mark.parametrize("seed", range(4))
def test_the_shortcut_leaves_the_allocator_as_every_request_would(kind, seed):
    chance = random.Random(seed)
    script, temporaries = random_script(chance), [3 * MIB, *(chance.randint(1, 300_000) for _ in range(4))]
    quick, plain = (Ledger(kind(None), pytest.fail) for _ in range(2))
    sizes = [MIB - 6000] * 6
    for ledger in (quick, plain):
        ids = [ledger.allocate(size) for size in sizes]
    for number in range(60):
        each = Pass(script, [sizes[0] + 200, *temporaries, 512 + 8 * number], quick.new_id(script.slots), ids, sizes)
        quick.apply_pass(each)
        plain.apply_all(each.entries())
        states = [
            (ledger.count, a.layout(), a.allocated, a.reserved, a.peak_allocated, a.peak_reserved)
            for ledger in (quick, plain)
            for a in [ledger.allocator]
        ]
        assert states[0] == states[1]
        for ledger in (quick, plain):
            ledger.allocator.reset_peaks()
        ids, sizes = each.carried_ids, each.carried_sizes
