"""A real GPU's way to `allocations`, which goes through the allocator's trace. test_gpu.py has it on a real one."""

import json
import subprocess
import sys
from pathlib import Path

import fake_card
import pytest
import torch
from support import trial_of, write
from test_allocations import BATCH, HIDDEN, LAYERS, TASKS, WEIGHTS, line_of

DRIVER = """
    import json, sys
    import torch
    import fake_card, net
    from orchestrator.measure.recorder import Recorder
    from orchestrator.measure.trial import Trial
    from orchestrator.protocol.messages import TimedSteps

    cap, backend, before_each_pass, params = json.loads(sys.argv[1])
    card, instruments = fake_card.install(cap, backend)
    forward = net.Net.forward
    net.Net.forward = lambda *args: exec(before_each_pass) or forward(*args)
    stacks = []
    recorder = Recorder(instruments, lambda m: type(m) is TimedSteps and stacks.append(card.stacks_taken), 2, 2)
    try:
        net.train(Trial(recorder), **params)
    except torch.OutOfMemoryError as error:
        groups, total = recorder.allocations_at_oom(error).groups, card.allocator.reserved
    else:
        figures = recorder.figures()
        groups, total = recorder.allocations_at_peak(figures).groups, figures.peak_allocated_bytes
    print(json.dumps({"groups": groups, "total": total, "stacks": stacks}))
"""

WITH_AND_WITHOUT = """
    import json, torch, transformers, peft
    from orchestrator.measure import cuda_origins
    from orchestrator.measure.observer import Observer
    from orchestrator.measure.origin_log import OriginLog, sightings

    torch.Tensor.is_cuda = property(lambda tensor: is_looking)
    is_looking, seen_so_far = False, 0

    class Log(OriginLog):
        take = None

        def note(self, seen):
            global is_looking, seen_so_far
            is_looking = True
            seen_so_far += len(sightings(seen, cuda_origins._address))
            is_looking = False

    def requests(step):
        with torch.profiler.profile(profile_memory=True) as profile:
            step()
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        return [event.nbytes() for event in events if event.name() == "[memory]"]

    observer, found = Observer(Log(), lambda: None, print), []
    config = transformers.LlamaConfig(
        hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2, vocab_size=99, use_cache=False
    )
    for lora, reentrant in ((False, None), (True, None), (False, False), (False, True)):
        model = transformers.LlamaForCausalLM(config).train()
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model = peft.get_peft_model(model, peft.LoraConfig()) if lora else model
        optimizer, ids = torch.optim.AdamW(model.parameters(), foreach=True), torch.ones(2, 8, dtype=torch.long)

        def step():
            for _ in range(2):
                model(ids, labels=ids).loss.backward()
            optimizer.step()
            observer.look_around([]) if observer._hooks else None
            optimizer.zero_grad()

        step()
        requests(step)
        plain = requests(step)
        observer.watch(True)
        found.append([plain, requests(step)])
        observer.watch(False)
    print(json.dumps([seen_so_far, found]))
"""


def run(source, *words):
    write("driver.py", source)
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import driver"]
    done = subprocess.run([*command, *words], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def on_a_card(cap=None, backend="native", before_each_pass="", **params):
    write("net.py", TASKS)
    return run(DRIVER, json.dumps([cap, backend, before_each_pass, params]))


def without_bytes(groups):
    """A card may give a block more than was asked for."""
    return {(kind, module, line and Path(line).name, *rest) for kind, module, line, *rest, _ in groups}


@pytest.mark.parametrize("params", [{}, {"track": False}, {"checkpointing": True}], ids=str)
def test_the_trace_gives_the_groups_that_seeing_every_operator_does(here, params):
    card = on_a_card(**params)
    cpu = trial_of(f"{here / 'net.py'}:train", **params).allocations.groups
    large = [group for group in cpu if group.bytes >= WEIGHTS // 2]
    # The card's input was made before the first step, where nothing is watched. What checkpointing computes again is
    # held by no variable that could show its shape.
    comparable = [g for g in large if (g.module or not g.line) and g.kind != "activations"]
    assert len(comparable) >= 6
    assert without_bytes(comparable) <= without_bytes(card["groups"])
    assert {g[:3] for g in without_bytes(large) if g[1]} <= {g[:3] for g in without_bytes(card["groups"])}
    assert sum(group[-1] for group in card["groups"]) == card["total"]
    assert [group[-2] for group in card["groups"] if group[0] == "workspace"] == [1]
    assert sum(group[-1] for group in card["groups"] if group[0] == "unknown") < 1024
    before_timed_steps, after_them = card["stacks"]
    assert before_timed_steps == after_them > 0


@pytest.mark.skipif(torch.__version__ < "2.15", reason="earlier versions always cache the workspace")
def test_a_workspace_that_is_freed_after_each_product_is_identified(here):
    source = """
        import json, torch, fake_card
        from orchestrator.measure.recorder import Recorder
        from orchestrator.measure.trial import Trial

        card, instruments = fake_card.install()
        card.caches_workspace = False
        recorder = Recorder(instruments, lambda message: None, 2, 2)
        x = torch.ones(64, 64)
        Trial(recorder).measure(lambda: x @ x)
        print(json.dumps(recorder.allocations_at_peak(recorder.figures()).groups))
    """
    largest = run(source)[0]
    assert (largest[0], largest[-1]) == ("workspace", fake_card.WORKSPACE)


def test_an_oom_has_the_blocks_of_that_moment_although_some_were_freed_since(here):
    batch = 16 * BATCH
    card = on_a_card(cap=600 * 2**20, batch_size=batch)
    assert [(group[0], group[1], group[3], group[5]) for group in card["groups"][:2]] == [
        ("saved_for_backward", "layers.*", f"[{batch}, {HIDDEN}]", 2),
        ("activations", "layers.*.up", f"[{batch}, {HIDDEN}]", 1),
    ]
    assert sum(group[-1] for group in card["groups"]) == card["total"]


@pytest.mark.parametrize(
    "statement", ["torch.cuda.reset_accumulated_memory_stats(0)", "torch.cuda.memory._record_memory_history()"]
)
def test_a_task_may_use_the_allocators_records_itself(here, statement):
    card = on_a_card(before_each_pass=statement)
    saved = ("saved_for_backward", "layers.*", line_of("net.py", "tanh"), f"[{BATCH}, {HIDDEN}]", "float32", LAYERS)
    assert saved in without_bytes(card["groups"])


def test_an_allocator_without_a_trace_still_gives_its_peak(here):
    card = on_a_card(backend="cudaMallocAsync")
    assert card["total"] > LAYERS * BATCH * HIDDEN * 4
    assert [(group[0], group[-1]) for group in card["groups"]] == [("unknown", card["total"])]


def test_watching_changes_no_allocation_and_no_free(here):
    """By PyTorch's profiler, with no dispatch mode, under which autograd would do less in place."""
    seen, pairs = run(WITH_AND_WITHOUT)
    assert seen > 1000
    for plain, watched in pairs:
        assert len(plain) > 500
        assert watched == plain
