"""The Trial's rules, and the warm server's, each in a real fork."""

import pytest
from support import trial_of, write

from orchestrator.measure import oom
from orchestrator.measure.breakdown import Label, breakdown_at_peak
from orchestrator.measure.meter import History

TASKS = """
    import enum, os
    from pathlib import Path
    import numpy, torch
    from torch.utils._python_dispatch import _get_current_dispatch_mode

    SETTING = os.environ.get("SETTING")

    def block(size):
        return torch.empty(size, dtype=torch.uint8)

    def stages(trial):
        with trial.stage("load"):
            weights = block(100)
            block(5000)
        sizes = iter([900, 10, 10, 10, 10])
        def step():
            with trial.stage("outer"):
                held = block(50)
                with trial.stage("inner"):
                    block(next(sizes))
        trial.measure(step)

    def tracking(trial):
        seen = []
        trial.measure(lambda: seen.append(_get_current_dispatch_mode() is not None))
        return {"tracked": seen}

    def storages(trial):
        array = torch.from_numpy(numpy.zeros(1000, numpy.uint8))
        array[10:20].add_(1)

    def recovers(trial):
        try:
            with trial.stage("first"):
                raise ValueError
        except ValueError:
            pass
        trial.measure(lambda: 1 / 0)

    def logs(trial, steps: int = 2):
        for _ in trial.steps():
            trial.log("loss", torch.tensor(0.5, requires_grad=True))
        trial.log("accuracy", 1, step=7)
        trial.save("replies.json", ["é"])
        return {"got": steps, "random": torch.rand(1), "setting": SETTING}

    class Colour(enum.Enum):
        RED = "red"

    def typed(trial, path: Path, colour: Colour, dtype: torch.dtype, shape: tuple[int, ...], fn=torch.relu):
        kinds = [type(value).__name__ for value in (colour, dtype, shape)]
        return {"kinds": kinds, "real": path.is_absolute() and callable(fn)}
"""


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write(tmp_path_factory.mktemp("trial") / "random.py", TASKS)  # the name of a standard module, too


def test_peaks_leave_out_load_and_include_the_first_step(tasks):
    outcome = trial_of(f"{tasks}:stages", steps=3)
    row = outcome.columns
    assert (row["weights_bytes"], row["load_peak_bytes"], row["peak_allocated_bytes"]) == (100, 5100, 1050)
    figures = {name: (s["allocated_bytes"], s["peak_allocated_bytes"]) for name, s in outcome.stages.items()}
    assert figures == {"load": (100, 5100), "inner": (150, 1050), "outer": (150, 1050)}
    assert row["step_s"] == sorted(value for _, _, value in outcome.series)[1]
    assert row["peak_reserved_bytes"] is None and row["activation_bytes"] is None


def test_the_cap_is_exact(tasks):
    assert trial_of(f"{tasks}:stages", steps=3, memory_limit=5100).status == "ok"
    row = trial_of(f"{tasks}:stages", memory_limit=5099).columns
    assert (row["status"], row["stage"], row["oom_requested_bytes"]) == ("oom", "load", 5000)


def test_timed_steps_are_never_tracked(tasks):
    assert trial_of(f"{tasks}:tracking", warmup=3, steps=2).columns["tracked"] == [True] * 3 + [False] * 2


def test_a_storage_counts_once_wherever_it_came_from(tasks):
    assert trial_of(f"{tasks}:storages").columns["peak_allocated_bytes"] == 1000


def test_a_failure_names_its_own_stage_and_not_one_that_was_survived(tasks):
    assert trial_of(f"{tasks}:recovers").columns["stage"] == "step"


def test_series_files_seeds_and_declared_common_parameters(tasks):
    first, again, other = (trial_of(f"{tasks}:logs", seed=seed) for seed in (0, 0, 1))
    assert [sample for sample in first.series if sample[0] != "step_s"] == [
        *(("loss", n, 0.5) for n in range(4)),
        ("accuracy", 7, 1),
    ]
    assert first.files["replies.json"].decode().split() == ["[", '"é"', "]"]
    assert first.columns["got"] == 2
    assert first.columns["random"] == again.columns["random"] != other.columns["random"]


def test_arguments_arrive_as_their_annotations_say(tasks):
    row = trial_of(f"{tasks}:typed", path="x", colour="RED", dtype="fp16", shape=[1, 2]).columns
    assert (row["kinds"], row["real"]) == (["Colour", "dtype", "tuple"], True)


def test_variables_are_there_at_import_and_stay_with_their_trial(tasks):
    assert [trial_of(f"{tasks}:logs", env=env).columns["setting"] for env in ({"SETTING": "on"}, None)] == ["on", None]


@pytest.mark.parametrize(
    ("top", "body", "why"),
    [
        ("X = torch.ones(2**22).sum()", "torch.ones(2**22).sum()", "computes"),
        ("F = open(__file__)", "len(F.read()) and 2**22", "opens files"),
    ],
)
def test_a_module_that_a_fork_cannot_inherit_is_imported_by_each_trial(tmp_path, top, body, why):
    task = write(tmp_path / "eager.py", f"import torch\n{top}\ndef task(trial): return {{'value': {body}}}\n")
    first, second = (trial_of(f"{task}:task", env={"OMP_NUM_THREADS": "2"}, timeout=60) for _ in range(2))
    assert why in first.notes[0]
    assert first.columns["value"] == second.columns["value"] == 2**22


def test_a_reused_address_is_not_taken_for_the_tensor_that_had_it():
    # Address 1 holds an activation at the peak and a gradient later; address 2 holds a weight throughout.
    history = History([(9, 5), (9, -5), (1, 100), (3, 50), (3, -50), (1, -100), (1, 30)], {1: 30, 2: 12})
    labels = [
        Label("gradient_bytes", 1, 30, 3),
        Label("other_weights_bytes", 2, 10, 0),
        Label("kv_cache_bytes", 3, 50, 2),
    ]
    parts = breakdown_at_peak(history, 3, labels)
    assert {name: size for name, size in parts.items() if size} == {"other_weights_bytes": 12, "kv_cache_bytes": 50}
    assert breakdown_at_peak(history, 5, labels) is None


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("CUDA out of memory. Tried to allocate 20.00 MiB", "oom"),
        ("CUDA error: out of memory", "oom"),
        ("CUDA driver error: out of memory", "oom"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "oom"),
        ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "oom"),
        ("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "oom"),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4 bytes", "host_oom"),
        ("std::bad_alloc", "host_oom"),
        ("CUDA error: device-side assert triggered", None),
        ("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED", None),
        ("Error invalid argument at line 3 in file ops.cu", None),
    ],
)
def test_spellings_of_out_of_memory_however_they_are_wrapped(text, status):
    outer = ValueError("outer")
    outer.__context__ = ExceptionGroup("several", [KeyError(), RuntimeError(text)])
    assert (oom.find(outer) or [None])[0] == status


def test_rays_out_of_memory_is_the_hosts():
    from ray.exceptions import OutOfMemoryError

    assert oom.find(OutOfMemoryError("killed"))[0] == "host_oom"


def test_metrics_beyond_the_limit_are_left_out_with_a_warning(here):
    write("many.py", "def task(trial, count: int): return {f'm{index}': index for index in range(count)}")
    within, beyond = (trial_of("many.py:task", count=count) for count in (50_000, 50_001))
    assert (len(within.metrics), within.columns["warnings"]) == (50_000, None)
    assert beyond.metrics == within.metrics and "only the first 50,000 metrics" in beyond.columns["warnings"]
