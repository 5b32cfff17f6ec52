"""Watching what fills the memory neither breaks an unusual job nor outstays its time."""

import pytest
from support import both_ways, trial_of, write
from test_allocations import assert_adds_up, by_kind
from test_allocations_on_a_card import run

TASKS = """
    import dataclasses, threading, torch
    from torch import nn

    def mlp(trial, layers=2):
        return nn.Sequential(*(m for _ in range(layers) for m in (nn.Linear(64, 64), nn.Tanh()))).to(trial.device)

    def batch(trial, size=1024):
        return torch.ones(size, 64, device=trial.device)

    def stale_views(trial):
        global half
        net = mlp(trial)
        optimizer, (half, _) = torch.optim.SGD(net.parameters(), foreach=False), net[0].weight.chunk(2)
        for _ in trial.steps():
            net(batch(trial)).sum().backward()
            optimizer.step()

    @dataclasses.dataclass
    class Loss(nn.Module):
        scale: float = 2

        def __post_init__(self):
            super().__init__()

        def forward(self, x):
            return x.sum() * self.scale

    def unhashable_module(trial):
        net, loss = mlp(trial), Loss()
        trial.measure(lambda: loss(net(batch(trial))).backward())

    class Output:
        @property
        def __dict__(self):
            raise KeyError("no peeking")

    class Touchy(nn.Module):
        def forward(self):
            return Output()

    def touchy_output(trial):
        net = mlp(trial)
        trial.track(net)
        trial.measure(lambda: (Touchy()(), net(batch(trial)).sum().backward()))

    class Waiting(nn.Module):
        def forward(self, inside, may_leave):
            inside.set()
            may_leave.wait()

    def module_in_a_thread(trial):
        net = mlp(trial)
        for _ in trial.steps():
            events = threading.Event(), threading.Event()
            thread = threading.Thread(target=Waiting(), args=events)
            thread.start()
            events[0].wait()
            table = batch(trial, 8192)
            net(batch(trial)).sum().backward()
            events[1].set()
            thread.join()
            del table

    class HookCounts(torch.utils.data.Dataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            return len(nn.modules.module._global_forward_hooks)

    def worker(trial):
        counts, loader = [], None
        for _ in trial.steps():
            loader = loader or iter(torch.utils.data.DataLoader(HookCounts(), num_workers=1))
            counts.append(int(next(loader)))
        return {"most_hooks": max(counts)}

    def retained_graph(trial):
        net, counts = mlp(trial), []
        for _ in trial.steps():
            loss = net(batch(trial)).sum()
            hooks = loss.grad_fn.register_prehook(lambda _: None).hooks_dict_ref()
            for _ in range(5):
                loss.backward(retain_graph=True)
            counts.append(len(hooks))
        return {"most_hooks": max(counts)}

    def updates_in_backward(trial):
        from orchestrator.measure import census

        net, walks, modules = mlp(trial, 50), [], census.modules
        census.modules = lambda model: walks.append(None) or modules(model)
        optimizers = {parameter: torch.optim.Adam([parameter]) for parameter in net.parameters()}
        for parameter in optimizers:
            parameter.register_post_accumulate_grad_hook(lambda p: optimizers[p].step() or optimizers[p].zero_grad())
        trial.measure(lambda: net(batch(trial)).sum().backward())
        return {"walks": len(walks)}
"""

BACKWARD_ON_ITS_OWN_THREAD = """
    import json, sys, threading, torch
    from concurrent.futures import ThreadPoolExecutor
    from torch import nn
    from torch.utils.checkpoint import checkpoint
    from orchestrator.measure.observer import Observer
    from orchestrator.measure.origin_log import OriginLog

    pool, engine = ThreadPoolExecutor(1), torch.autograd._engine_run_backward

    def run_as_for_a_gpu(*args, **kwargs):
        if threading.current_thread() is threading.main_thread():
            return pool.submit(engine, *args, **kwargs).result()
        return engine(*args, **kwargs)

    class Log(OriginLog):
        take = note = lambda *_: None

    torch.autograd._engine_run_backward, log, found = run_as_for_a_gpu, Log(), []

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Sequential(*(nn.Linear(2, 2) for _ in range(20))), nn.Linear(2, 2)

        def forward(self, x):
            return self.head(checkpoint(self.body, x, use_reentrant=True) if sys.argv[1] == "reentrant" else x)

    def note_module(tensor):
        tensor.grad_fn.register_hook(lambda *_: found.append(log.place.module))

    net = Net()
    Observer(log, lambda: None, sys.exit).watch(True)
    for _ in range(2):
        y = net(x := torch.ones(2, 2, requires_grad=True))
        if sys.argv[1] == "reentrant":
            note_module(y)
        else:
            (y,) = torch.autograd.grad(y.pow(2).sum(), x, create_graph=True)
            for node in (y.grad_fn, *(each for each, _ in y.grad_fn.next_functions if each)):
                node.register_hook(lambda *_: found.append(log.place.module))
        y.sum().backward()
    print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write(tmp_path_factory.mktemp("harmless") / "jobs.py", TASKS)


@pytest.mark.parametrize("task", ["stale_views", "unhashable_module"])
def test_an_unusual_job_is_followed_to_its_end(tasks, task):
    outcome = trial_of(f"{tasks}:{task}")
    assert_adds_up(outcome)
    assert not outcome.columns["warnings"]
    assert by_kind(outcome)["saved_for_backward"] >= 2 * 1024 * 64 * 4


@both_ways
def test_a_fault_in_looking_ends_the_watching_and_not_the_job(tasks, how):
    outcome = trial_of(f"{tasks}:touchy_output", **how)
    assert_adds_up(outcome)
    assert "not followed after KeyError: 'no peeking'" in outcome.columns["warnings"]
    assert set(by_kind(outcome)) <= {"weights", "gradients", "unknown"}


def test_another_threads_module_does_not_move_the_task(tasks):
    outcome = trial_of(f"{tasks}:module_in_a_thread")
    assert_adds_up(outcome)
    assert [group.kind for group in outcome.allocations.groups if group.shape == "[8192, 64]"] == ["other"]


def test_a_data_loaders_worker_has_no_hooks(tasks):
    assert trial_of(f"{tasks}:worker").metrics == {"most_hooks": 0}


def test_a_retained_graph_keeps_only_the_tasks_own_hook(tasks):
    assert trial_of(f"{tasks}:retained_graph").metrics == {"most_hooks": 1}


def test_the_model_is_not_walked_for_each_parameters_optimizer(tasks):
    outcome = trial_of(f"{tasks}:updates_in_backward")
    assert_adds_up(outcome)
    assert outcome.metrics["walks"] < 20
    assert by_kind(outcome)["optimizer_state"] >= 2 * 49 * 64 * 64 * 4


def test_nodes_that_backwards_thread_numbers_do_not_confuse_the_modules(here):
    assert run(BACKWARD_ON_ITS_OWN_THREAD, "reentrant") == ["head", "head"]
    assert set(run(BACKWARD_ON_ITS_OWN_THREAD, "create_graph")) == {None}
