"""What a task can do to make its figures say less than they seem to, measured and predicted."""

import pytest
from support import both_ways, rows, trial_of, vramsweep, write

MIB = 2**20

TASKS = """
    import copy, ctypes, multiprocessing, os, subprocess, sys
    import torch

    def block(trial, mib):
        return torch.empty(mib * 2**20, dtype=torch.uint8, device=trial.device)

    def copies(trial):
        net = torch.nn.Linear(4, 4).to(trial.device)
        own = net.register_forward_hook(print)
        trial.track(net)
        torch.save(net, trial.folder / "net.pt")
        loaded = torch.load(trial.folder / "net.pt", weights_only=False)
        others = [loaded, copy.deepcopy(net)]
        own.remove()
        net(torch.ones(1, 4, device=trial.device))
        return {"hooks": [repr(list(other._forward_hooks.values())) for other in others]}

    def tries(trial, sizes: list[int], last: int = 1):
        for mib in sizes:
            try:
                block(trial, mib)
            except RuntimeError:
                pass
        block(trial, last)

    def catches_from_c(trial):
        try:
            ctypes.pythonapi.PyErr_SetString(ctypes.py_object(torch.OutOfMemoryError), b"CUDA out of memory")
        except torch.OutOfMemoryError:
            pass

    def takes_the_names(trial, stopped_early: str = "mine"):
        tries(trial, [99])
        return {"caught_ooms": "mine too"}

    def sets_fraction(trial, fraction: float, mib: int):
        torch.cuda.set_per_process_memory_fraction(fraction)
        block(trial, mib)

    def delegates(trial, way: str, own: int = 0):
        with trial.stage("work"):
            if own:
                block(trial, own)
            if way == "subprocess":
                subprocess.run([sys.executable, "-S", "-c", "pass"])
            elif way == "system":
                os.system("true")
            elif way == "loader":
                list(torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=list))
            else:
                child = multiprocessing.get_context(way).Process(target=int)
                child.start()
                child.join()
"""

BACKS_OFF = """
    import sys
    import torch

    size, where = int(sys.argv[1]), "cuda" if torch.cuda.is_available() else "cpu"
    net = torch.nn.Linear(64, 65536).to(where)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(40):
        try:
            net(torch.randn(size, 64, device=where)).sum().backward()
            optimizer.step()
        except torch.OutOfMemoryError:
            size //= 2
        optimizer.zero_grad()
"""


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write(tmp_path_factory.mktemp("answers") / "mine.py", TASKS)


@both_ways
def test_a_tracked_model_is_saved_and_copied_without_our_hook(tasks, how):
    outcome = trial_of(f"{tasks}:copies", **how)
    assert outcome.status == "ok", outcome.log.decode()
    assert outcome.columns["hooks"] == ["[<built-in function print>]"] * 2
    assert outcome.log == b""  # the task could still remove its own


@both_ways
@pytest.mark.parametrize(
    ("sizes", "last", "status", "caught"),
    [([1], 1, "ok", 0), ([99, 1, 98], 1, "ok", 2), ([1], 99, "oom", 0), ([99], 99, "oom", 1)],
)
def test_the_ooms_that_a_task_went_on_from_are_counted(tasks, how, sizes, last, status, caught):
    row = trial_of(f"{tasks}:tries", sizes=sizes, last=last, memory_limit="32MiB", **how).columns
    assert (row["status"], row["caught_ooms"]) == (status, caught)


def test_one_that_native_code_raises_is_counted_as_cudas_allocator_raises_it(tasks):
    assert trial_of(f"{tasks}:catches_from_c").columns["caught_ooms"] == 1


def test_a_script_that_backs_off_does_not_fit_also_when_its_rows_are_reused(here):
    write("s.py", BACKS_OFF)
    words = ("fit", "script", "script=s.py", "args={size}", "memory_limit=64MiB", "--largest", "size", "--step", "32")
    assert "caught the error and went on" in " ".join(vramsweep(*words, "--max", "4096").stdout.split())
    (answer,) = rows(*words, "--max", "4096")
    # The weights take 16.25 MiB, and the output 0.25 MiB a sample: 192 samples exceed 64 MiB.
    assert (answer["largest"], answer["first_oom"], answer["limited_by"]) == (160, 192, "memory")
    assert rows("query", "results/script", "select * from history") == []


def test_a_task_keeps_the_names_of_the_new_columns(here, tasks):
    (row,) = rows("run", f"{tasks}:takes_the_names", "memory_limit=32MiB")
    names = ("stopped_early", "_stopped_early", "caught_ooms", "_caught_ooms")
    assert [row[name] for name in names] == ["mine", False, "mine too", 1]


@pytest.mark.parametrize(
    "how", [{"predict": True, "card": "t4"}, pytest.param({"device": "cuda"}, marks=pytest.mark.gpu)], ids=str
)
@pytest.mark.parametrize(("fraction", "mib", "status"), [(1.0, 512, "ok"), (1.0, 2048, "oom"), (0.001, 512, "oom")])
def test_a_task_can_lower_its_cap_but_not_lift_it(tasks, how, fraction, mib, status):
    assert trial_of(f"{tasks}:sets_fraction", fraction=fraction, mib=mib, memory_limit="1GiB", **how).status == status


@both_ways
@pytest.mark.parametrize("way", ["subprocess", "system", "fork", "spawn"])
def test_a_childs_work_is_not_reported_as_no_memory(tasks, how, way):
    outcome = trial_of(f"{tasks}:delegates", way=way, **how)
    assert outcome.status == "ok" and "neither counted nor capped" in outcome.columns["warnings"]
    assert outcome.columns["peak_allocated_bytes"] is outcome.stages["work"]["peak_allocated_bytes"] is None


@pytest.mark.parametrize(
    ("way", "warned"), [("subprocess", True), ("fork", True), ("system", False), ("loader", False)]
)
def test_beside_a_tasks_own_work_only_a_child_that_may_compute_is_warned_of(tasks, way, warned):
    row = trial_of(f"{tasks}:delegates", way=way, own=4).columns
    assert (row["peak_allocated_bytes"], bool(row["warnings"])) == (4 * MIB, warned)


def test_a_search_gives_no_answer_for_a_childs_work(here):
    write("s.py", "import subprocess, sys; subprocess.run([sys.executable, '-S', '-c', 'pass'])")
    (answer,) = rows("fit", "script", "script=s.py", "args={n}", "memory_limit=1MiB", "--largest", "n", code=1)
    assert (answer["largest"], answer["limited_by"]) == (None, "error") and "not seen" in answer["error"]
