"""The table `allocations`: its arithmetic, its lines, and that looking changes nothing."""

import json
import math
from collections import Counter
from pathlib import Path

import pytest
from support import both_ways, trial_of, write

from orchestrator.protocol.allocations import KIND_OF_COLUMN

BATCH, WIDTH, HIDDEN, LAYERS = 4096, 128, 512, 3
WEIGHTS = LAYERS * 2 * WIDTH * HIDDEN * 4

TASKS = f"""
    import torch
    from torch import nn
    from torch.utils.checkpoint import checkpoint

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear({WIDTH}, {HIDDEN}, bias=False), nn.Linear({HIDDEN}, {WIDTH}, bias=False)

        def forward(self, x):
            hidden = self.up(x).tanh()  # tanh
            return self.down(hidden)  # down

    class Net(nn.Module):
        def __init__(self, checkpointing):
            super().__init__()
            self.checkpointing, self.layers = checkpointing, nn.ModuleList(Block() for _ in range({LAYERS}))

        def forward(self, x):
            for layer in self.layers:
                x = checkpoint(layer, x, use_reentrant=False) if self.checkpointing else layer(x)
            return x

    def train(trial, batch_size: int = {BATCH}, checkpointing: bool = False, track: bool = True, closure: bool = False):
        with trial.stage("load"):
            net = Net(checkpointing).to(trial.device)
        optimizer = torch.optim.AdamW(net.parameters(), foreach=True)
        if track:
            trial.track(net, optimizer)
        x = torch.ones(batch_size, {WIDTH}, device=trial.device)

        def passes():
            with trial.stage("forward"):
                loss = net(x).sum()
            with trial.stage("backward"):
                loss.backward()  # backward

        def step():
            if not closure:
                passes()
            optimizer.step(passes if closure else None)  # update
            optimizer.zero_grad()

        trial.measure(step)

    def odd_modules(trial):
        from torch.jit._script import script  # torch 2.16 no longer exports it

        lazy, scripted = nn.LazyLinear(8).to(trial.device), script(nn.Linear(8, 8).to(trial.device))
        sparse = nn.Embedding(100, 8, sparse=True)
        optimizer = torch.optim.SGD([*lazy.parameters(), *scripted.parameters(), *sparse.parameters()])

        def step():
            x = torch.ones(4, 3, 8, device=trial.device)
            y = torch.vmap(nn.Tanh())(scripted(lazy(x))) + sparse(torch.tensor([1, 2, 3]))
            nn.MSELoss()(y, x).backward(retain_graph=True)
            y.sum().backward()
            optimizer.step()

        trial.measure(step)
"""


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write(tmp_path_factory.mktemp("allocations") / "net.py", TASKS)


def line_of(path, remark):
    lines = Path(path).read_text().splitlines()
    return f"{Path(path).name}:{next(n for n, line in enumerate(lines, 1) if line.endswith(f'# {remark}'))}"


def groups_of(outcome, kind=None):
    """With each line's file by its name alone."""
    groups = [g._replace(line=g.line and Path(g.line).name) for g in outcome.allocations.groups]
    return [group for group in groups if kind in (None, group.kind)]


def by_kind(outcome):
    sizes = Counter()
    for group in outcome.allocations.groups:
        sizes[group.kind] += group.bytes
    return sizes


def add_cached_workspaces(how):
    """From torch 2.15 each product allocates a workspace, which moves a small model's peak into a product."""
    return how and how | {"for_torch": "2.14"}


def assert_adds_up(outcome):
    assert outcome.status == "ok", outcome.log.decode()
    assert by_kind(outcome).total() == outcome.columns["peak_allocated_bytes"]
    assert "could not be worked out" not in (outcome.columns["warnings"] or "")


@both_ways
@pytest.mark.parametrize("track", [True, False])
def test_saved_tensors_and_weights_are_what_arithmetic_says(tasks, how, track):
    outcome = trial_of(f"{tasks}:train", track=track, **add_cached_workspaces(how))
    assert_adds_up(outcome)
    hidden = ("layers.*", line_of(tasks, "tanh"), f"[{BATCH}, {HIDDEN}]", "float32")
    assert groups_of(outcome)[0] == ("saved_for_backward", *hidden, LAYERS, LAYERS * BATCH * HIDDEN * 4)
    assert {group[1:] for group in groups_of(outcome, "weights")} == {
        ("layers.*.up", None, f"[{HIDDEN}, {WIDTH}]", "float32", LAYERS, WEIGHTS // 2),
        ("layers.*.down", None, f"[{WIDTH}, {HIDDEN}]", "float32", LAYERS, WEIGHTS // 2),
    }
    # The peak is in the last tanh's backward, which holds its output's gradient and makes its input's.
    wide = [group for group in groups_of(outcome, "backward_temporaries") if group.shape == hidden[2]]
    assert {(group.module, group.line, group.count) for group in wide} == {
        (module, line_of(tasks, "backward"), 1) for module in ("layers.*", "layers.*.down")
    }
    assert not by_kind(outcome)["unknown"]


@both_ways
@pytest.mark.parametrize("closure", [False, True])
def test_an_optimizers_temporaries_are_not_called_activations(tasks, how, closure):
    outcome = trial_of(f"{tasks}:train", batch_size=1, closure=closure, **add_cached_workspaces(how))
    assert_adds_up(outcome)
    sizes = by_kind(outcome)
    assert (sizes["weights"], sizes["gradients"], sizes["activations"]) == (WEIGHTS, WEIGHTS, 0)
    assert sizes["optimizer_state"] == pytest.approx(2 * WEIGHTS, abs=64)  # a CPU counts the steps' numbers too
    assert sizes["optimizer_temporaries"] == pytest.approx(WEIGHTS, abs=64)  # the square roots of the second moments
    assert {group.line for group in groups_of(outcome, "optimizer_temporaries")} == {line_of(tasks, "update")}
    assert outcome.columns["activation_bytes"] >= WEIGHTS  # that column keeps its meaning


@both_ways
def test_checkpointing_saves_only_each_layers_input(tasks, how):
    outcome = trial_of(f"{tasks}:train", checkpointing=True, **how)
    assert_adds_up(outcome)
    assert by_kind(outcome)["saved_for_backward"] == LAYERS * BATCH * WIDTH * 4
    assert groups_of(outcome, "activations")[0][2:6] == (line_of(tasks, "tanh"), f"[{BATCH}, {HIDDEN}]", "float32", 1)


@both_ways
def test_an_oom_has_the_blocks_that_were_alive_when_it_came(tasks, how):
    batch = 16 * BATCH  # a layer keeps 160 MiB, and makes 128 MiB more on the way
    outcome = trial_of(f"{tasks}:train", batch_size=batch, memory_limit="600MiB", **how)
    assert (outcome.status, outcome.columns["stage"]) == ("oom", "forward")
    hidden = f"[{batch}, {HIDDEN}]"
    assert [(group.kind, group.module, group.shape, group.count) for group in groups_of(outcome)[:2]] == [
        ("saved_for_backward", "layers.*", hidden, 2),
        ("activations", "layers.*.up", hidden, 1),
    ]
    if how:
        assert f"{by_kind(outcome).total()} reserved" in outcome.columns["error"]
        assert by_kind(outcome)["fragmentation"] > 0


@both_ways
def test_a_scripts_blocks_are_put_down_to_its_own_lines(here, how):
    source = """
        import sys, torch
        device = sys.argv[1]
        net = torch.nn.Sequential(torch.nn.Linear(64, 2048, False), torch.nn.ReLU(), torch.nn.Linear(2048, 1))
        net.to(device)
        optimizer = torch.optim.SGD(net.parameters())
        table = torch.zeros(3000, 4096, dtype=torch.float16, device=device)  # table
        for _ in range(100):
            loss = net(torch.ones(1024, 64, device=device)).mean()  # forward
            loss.backward()
            optimizer.step()
    """
    script = write(here / "fit.py", source)
    outcome = trial_of("script", script=str(script), args="{device}", **how)
    assert_adds_up(outcome)
    assert groups_of(outcome)[0][:6] == ("other", None, line_of(script, "table"), "[3000, 4096]", "float16", 1)
    relu = groups_of(outcome, "saved_for_backward")[0]
    assert relu[1:] == ("*", line_of(script, "forward"), "[1024, 2048]", "float32", 1, 1024 * 2048 * 4)


@pytest.mark.parametrize(
    "build",
    [
        'nn.Sequential(*[nn.Linear(1024, 1024, False, device="cuda") for _ in range(20)])',
        'nn.Sequential(*[nn.Linear(1024, 1024, False) for _ in range(20)]).to("cuda")',
        "class Net(nn.Sequential):\n"
        "    def __init__(self):\n"
        '        super().__init__(*[nn.Linear(1024, 1024, False, device="cuda") for _ in range(20)])\n'
        "Net()",
    ],
    ids=["built there", "moved there", "before its own __init__"],
)
def test_a_model_that_does_not_load_is_weights(here, build):
    script = write(here / "load.py", f"from torch import nn\n{build}")
    outcome = trial_of("script", script=str(script), predict=True, memory_limit="41MiB")
    assert outcome.status == "oom"
    assert by_kind(outcome) == {"weights": 10 * 1024 * 1024 * 4}


@both_ways
def test_a_copy_of_the_model_that_never_runs_is_weights(here, how):
    source = """
        import copy, sys, torch
        net = torch.nn.Linear(1024, 1024, False, device=sys.argv[1])
        average = copy.deepcopy(net)
        optimizer = torch.optim.SGD(net.parameters())
        for _ in range(100):
            net(torch.ones(8, 1024, device=sys.argv[1])).mean().backward()
            optimizer.step()
    """
    outcome = trial_of("script", script=str(write(here / "fit.py", source)), args="{device}", **how)
    assert by_kind(outcome)["weights"] == 2 * 1024 * 1024 * 4


def test_unusual_modules_and_tensors_do_no_harm(tasks):
    outcome = trial_of(f"{tasks}:odd_modules")
    assert_adds_up(outcome)
    assert by_kind(outcome)["weights"] == (2 * (8 * 8 + 8) + 100 * 8) * 4


@pytest.mark.parametrize(
    "point",
    [
        {"task": "train", "method": "lora", "seq_len": 512},
        {"task": "train", "method": "qlora", "quantization": "nf4", "checkpointing": True, "accumulation": 2},
        {"task": "train", "world_size": 4, "parallel": "fsdp"},
        {"task": "train", "world_size": 4, "parallel": "ddp"},
        {"task": "generate", "batch_size": 16, "seq_len": 16, "new_tokens": 400},
    ],
    ids=lambda point: "-".join(map(str, point.values())),
)
def test_the_kinds_agree_with_the_columns(point):
    outcome = trial_of(model="smollm2-135m", predict=True, for_torch="2.14", **point)  # which caches its workspaces
    assert_adds_up(outcome)
    expected, sizes = Counter(), by_kind(outcome)
    for column, kind in KIND_OF_COLUMN.items():
        expected[kind] += outcome.columns[column]
    assert {kind: sizes[kind] for kind in expected} == pytest.approx(dict(expected), rel=0.01, abs=2**20)
    assert sizes["workspace"] > 0 == sizes["unknown"]


def test_logits_are_told_from_what_else_is_saved():
    tokens, vocabulary = 2048, 49152
    outcome = trial_of("train", model="smollm2-135m", seq_len=tokens, predict=True)
    logits = groups_of(outcome, "logits")
    # In float32: the log-probabilities, their gradient, and the gradient that is made of the two.
    assert sum(group.bytes for group in logits) == 3 * tokens * vocabulary * 4
    assert all(math.prod(json.loads(group.shape)) == tokens * vocabulary for group in logits)
    stages, sizes = outcome.allocations.step
    assert sizes["logits"][len(stages) - 1 - stages[::-1].index("backward")] == 0  # the head's gradient is as wide
    assert any(group.line.startswith("modeling_llama.py:") for group in groups_of(outcome, "saved_for_backward"))


@both_ways
def test_the_step_is_sampled_up_to_its_peak_and_back(tasks, how):
    outcome = trial_of(f"{tasks}:train", **how)
    stages, sizes = outcome.allocations.step
    totals = [sum(moment) for moment in zip(*sizes.values(), strict=True)]
    assert max(totals) == pytest.approx(outcome.columns["peak_allocated_bytes"], rel=0.02)
    assert stages[totals.index(max(totals))] == "backward"
    assert (stages[0], stages[-1]) == ("forward", "step")
    assert set(sizes["weights"]) == {WEIGHTS}
    assert min(min(each) for each in sizes.values()) == 0
    assert sizes["saved_for_backward"][-1] == BATCH * WIDTH * 4  # the input outlives the step


def test_nothing_watches_a_timed_step(here):
    source = """
        import torch

        def task(trial):
            net, counts = torch.nn.Linear(4, 4), []
            for _ in trial.steps():
                net(torch.ones(4)).sum().backward()
                is_wrapped = torch.autograd._engine_run_backward is not torch.autograd.graph._engine_run_backward
                counts.append(len(torch.nn.modules.module._global_forward_hooks) + is_wrapped)
            return {"counts": counts}
    """
    assert trial_of(f"{write('t.py', source).resolve()}:task", steps=3).metrics["counts"] == [2, 2, 0, 0, 0]


def test_compiled_code_is_compiled_once_and_whole(here):
    source = """
        import torch
        graphs = []
        net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
        fast = torch.compile(net, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)

        def task(trial):
            from torch.utils._python_dispatch import _disable_current_modes

            for _ in trial.steps():
                with _disable_current_modes():  # a GPU's meter has none
                    fast(torch.ones(4)).sum().backward()
            return {"graphs": len(graphs)}
    """
    outcome = trial_of(f"{write('t.py', source).resolve()}:task")
    assert_adds_up(outcome)
    assert outcome.metrics == {"graphs": 1}
    assert b"global hooks" not in outcome.log


def test_a_library_outside_site_packages_is_still_no_part_of_the_users_code(here):
    write("target/helpers-1.0.dist-info/METADATA", "Name: helpers")
    write("target/helpers/__init__.py", "import torch\ndef make(): return torch.ones(2**20)")
    write("mine.py", "def task(trial):\n    import helpers\n    helpers.make()")
    largest = trial_of("mine.py:task", env={"PYTHONPATH": str(here / "target")}).allocations.groups[0]
    assert largest.line.endswith("mine.py:3") and largest.bytes == 2**22
