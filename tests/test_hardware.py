"""Decisions that depend on hardware, with the hardware faked."""

import contextlib
import dataclasses
import functools
import os
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
from support import write

from orchestrator.errors import InputError
from orchestrator.executors.executor import Job
from orchestrator.executors.ray import connect
from orchestrator.executors.ray.discovery import version_differences
from orchestrator.executors.ray.inventory import Inventory, Node
from orchestrator.isolation import exit_status
from orchestrator.isolation.gauges import Gauges
from orchestrator.machine import cgroups, diagnostics, gpu_types, hardware, host_memory, nvml
from orchestrator.measure import oom
from orchestrator.protocol.columns import Columns
from orchestrator.protocol.orders import Slot
from orchestrator.protocol.results import RankResult, TrialResult
from orchestrator.protocol.status import Status
from orchestrator.schedule import quarantine
from orchestrator.sweep.options import Options
from orchestrator.units import GIB, MIB

A100 = hardware.Gpu("NVIDIA A100-SXM4-40GB", "GPU-b", 40_400 * MIB, (8, 0))


@pytest.fixture
def cards(monkeypatch):
    """Two cards, as NVML would show them."""
    state = {
        key: SimpleNamespace(used=used, processes=[], energy=0, reasons=0)
        for key, used in (("GPU-a", 9 * GIB), ("GPU-b", 0))
    }
    monkeypatch.setattr(nvml, "_started", lambda: True)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", state.__getitem__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda card, version: card)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda card: card.processes)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", lambda card: card.energy)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda card: card.reasons)
    monkeypatch.delattr(pynvml, "nvmlDeviceGetCurrentClocksThrottleReasons", raising=False)
    return state


@pytest.mark.parametrize(
    ("listed", "shared", "expected"),
    [
        ((7, 3 * GIB), True, (5 * GIB, "process")),
        ((99, 3 * GIB), False, (5 * GIB, "card")),
        ((7, None), True, (None, None)),
    ],
)
def test_the_process_figure_is_its_own_or_marked_or_null(cards, listed, shared, expected):
    card = cards["GPU-b"]
    gauges = Gauges(nvml.NvmlDevice("GPU-b"), shared)
    card.used, card.processes, card.reasons = 3 * GIB, [SimpleNamespace(pid=listed[0], usedGpuMemory=listed[1])], 0x40
    gauges.follow(timing=True)
    gauges.follow(timing=False)
    gauges.read_process(7)
    card.used = 0
    columns = gauges.columns(
        RankResult(Columns(status=Status.OK, peak_reserved_bytes=4 * GIB, step_s=0.1), reserved_at_end=2 * GIB)
    )
    assert (columns.peak_device_bytes, columns.device_scope) == expected
    assert (columns.neighbour_bytes, columns.throttled, columns.step_energy_j) == (0, True, None)


@pytest.mark.parametrize(
    ("others", "used", "asked", "cap", "flagged"),
    [(30, 39.9, 1, None, True), (0, 39.9, 1, None, False), (30, 35, 100, None, False), (10, 18.5, 1, 8 * GIB, False)],
    ids=["crowded", "alone", "hopeless anyway", "its own cap"],
)
def test_an_oom_is_the_neighbours_only_if_an_empty_card_might_have_done(others, used, asked, cap, flagged):
    columns = Columns(status=Status.OOM, neighbour_bytes=others * GIB, oom_requested_bytes=asked * GIB)
    assert exit_status.of_card(columns, int(used * GIB), 40 * GIB, cap).neighbour_oom == flagged


def test_a_vague_cublas_error_is_an_oom_only_on_a_full_card():
    columns = Columns(status=Status.ERROR, error="CUBLAS_STATUS_NOT_INITIALIZED when calling cublasCreate")
    assert exit_status.of_card(columns, 40 * GIB - MIB, 40 * GIB, None).status == "oom"
    assert exit_status.of_card(columns, GIB, 40 * GIB, None) == Columns()


def test_sigkill_is_a_host_oom_only_when_the_kernel_says_so():
    assert [exit_status.of_death(-9, b"", kernel).status for kernel in (False, True)] == ["crashed", "host_oom"]


def test_when_the_host_runs_short_the_greedy_trial_is_stopped_and_its_neighbour_is_not(monkeypatch):
    guard = host_memory.HostGuard([os.getpid()], None, trials_at_once=2)
    held = guard._held(walk=True)
    for total, available, stopped in ((3 * held, 0.5, False), (3 * held, 0.07, True), (100 * held, 0.07, False)):
        monkeypatch.setattr(
            host_memory, "room", lambda total=total, available=available: (int(total * available), total)
        )
        assert (guard.check() is not None) == stopped


def gpu_machine(cuda="13.0"):
    machine = hardware.look()
    return dataclasses.replace(machine, gpus=(A100,), versions=machine.versions | {"cuda": cuda, "driver": "580"})


def test_a_card_larger_than_the_gpu_is_refused():
    inventory = Inventory([Node("n", gpu_machine(), 1, 1, "A100")], Options(Path()), "the cluster", pytest.fail)

    def point(card):
        return SimpleNamespace(value={"gpu_type": "a100", "card": card}.get, has_ranks=False)

    inventory.check([point("rtx-4090"), point("a100-40gb")])
    with pytest.raises(InputError, match=r"h100 has 79\.18 GiB, so the NVIDIA A100"):
        inventory.check([point("h100")])


def test_a_search_over_cards_of_two_sizes_needs_a_cap_or_a_type():
    small = dataclasses.replace(gpu_machine(), gpus=(dataclasses.replace(A100, name="T4", total_bytes=15 * GIB),))
    inventory = Inventory(
        [Node("a", gpu_machine(), 1, 1, "A100"), Node("t", small, 1, 1, "T4")], Options(Path()), "it", print
    )
    inventory.check_one_size(
        [SimpleNamespace(value=given.get) for given in ({"gpu_type": "t4"}, {"memory_limit": GIB})]
    )
    with pytest.raises(InputError, match="needs one size of GPU"):
        inventory.check_one_size([SimpleNamespace(value={"memory_limit": 20 * GIB}.get)])


@pytest.mark.parametrize(
    ("name", "mib", "is_one", "is_not"),
    [
        ("NVIDIA A100-SXM4-40GB", 40_326, "a100 A100-40GB a100-sxm4-40gb A100-40G 40gb", "a100-80gb a10 a100-pcie"),
        ("NVIDIA A100 80GB PCIe", 81_151, "a100 a100-80gb a100-pcie", "a100-40gb"),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", 9_728, "a100 1g.10gb", "a100-80gb 2g.10gb"),
        ("NVIDIA GeForce RTX 3090", 24_121, "rtx-3090 3090", "rtx-3090-ti"),
        ("NVIDIA GeForce RTX 3090 Ti", 24_121, "rtx-3090-ti rtx geforce", "rtx-3090 3090"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", 16_000, "4070-ti-super", "4070 4070-ti"),
        ("NVIDIA GeForce RTX 4060 Ti", 15_944, "rtx-4060-ti-16gb", "rtx-4060-ti-8gb"),
        ("NVIDIA L40S", 45_467, "l40s l40s-48gb", "l4 l40"),
        ("A100", 0, "a100", "a100-80gb"),
        ("A100-80G", 0, "a100 a100-80gb", "a100-40gb"),
    ],
)
def test_gpu_types_match_by_whole_words_and_size(name, mib, is_one, is_not):
    matching = [word for word in f"{is_one} {is_not}".split() if gpu_types.is_type(word, name, mib * MIB)]
    assert matching == is_one.split()


@pytest.mark.parametrize(
    ("cuda", "driver", "driver_cuda", "capability", "said"),
    [
        ("13.0", "570.86.15", 12, (8, 0), "570.86.15 is too old.*install driver 580 or later, or torch 2.14 built"),
        ("13.0", "470.57.02", 11, (8, 0), "install driver 580 or later(?!, or torch)"),
        ("13.0", "570.86.15", 12, (7, 0), "A100-SXM4-40GB is too old.*install torch 2.14 built for CUDA 12.6"),
        ("13.0", "570.86.15", None, (8, 0), "570.86.15 is too old"),
        ("13.0", "580.65.06", 13, (7, 0), "A100-SXM4-40GB is too old.*install torch 2.14 built for CUDA 12.6"),
        ("13.2", "580.65.06", 13, (8, 0), None),
        ("13.0", "535.1", 13, (8, 0), None),  # with a compatibility package
        ("12.6", "535.1", 12, (7, 0), None),
    ],
)
def test_a_machine_that_cannot_run_its_torch_is_refused(monkeypatch, cuda, driver, driver_cuda, capability, said):
    machine = gpu_machine(cuda)
    machine = dataclasses.replace(
        machine,
        gpus=(dataclasses.replace(A100, capability=capability),),
        versions=machine.versions | {"driver": driver},
        driver_cuda=driver_cuda,
    )
    monkeypatch.setattr(hardware, "look", lambda visible: machine)
    with pytest.raises(InputError, match=said) if said else contextlib.nullcontext():
        assert connect.expected_settings(Options(Path()), {}).capability == capability


def test_migs_failed_assertion_is_an_oom():
    said = '{} INTERNAL ASSERT FAILED at "/pytorch/c10/cuda/{}.cpp":1154, please report a bug to PyTorch.'
    assert oom.find(RuntimeError(said.format("NVML_SUCCESS == r", "CUDACachingAllocator")))[0] == "oom"
    assert not oom.find(RuntimeError(said.format("!block->allocated", "CUDACachingAllocator")))
    assert not oom.find(RuntimeError(said.format("NVML_SUCCESS == r", "PeerToPeerAccess")))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "4:memory:/slurm/uid_1/job_7/step_0\n2:cpu,cpuacct:/slurm/uid_1/job_7\n0::/",
            {
                "memory/memory.limit_in_bytes": 2**63 - 4096,
                "memory/slurm/uid_1/job_7/memory.limit_in_bytes": GIB,
                "memory/slurm/uid_1/job_7/memory.usage_in_bytes": 600 * MIB,
                "memory/slurm/uid_1/job_7/memory.stat": f"inactive_file 1\ntotal_inactive_file {100 * MIB}",
                "memory/slurm/uid_1/job_7/step_0/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 2",
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/slurm/uid_1/job_7/cpu.cfs_quota_us": 50_000,
                "cpu/slurm/uid_1/job_7/cpu.cfs_period_us": 100_000,
            },
        ),
        (
            "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            {
                "memory/memory.limit_in_bytes": GIB,
                "memory/memory.usage_in_bytes": 500 * MIB,
                "memory/memory.oom_control": "oom_kill 2",
                "cpu/cpu.cfs_quota_us": 50_000,
                "cpu/cpu.cfs_period_us": 100_000,
            },
        ),
        (
            "0::/job_7/step_0",
            {
                "job_7/memory.max": GIB,
                "job_7/memory.current": 600 * MIB,
                "job_7/memory.stat": f"inactive_file {100 * MIB}",
                "job_7/cpu.max": "50000 100000",
                "job_7/step_0/memory.max": "max",
                "job_7/step_0/cpu.max": "max 100000",
                "job_7/step_0/memory.events": "oom 3\noom_kill 2",
            },
        ),
    ],
    ids=["slurm v1", "docker v1", "slurm v2"],
)
def test_a_jobs_limits_are_seen_under_either_cgroup(here, monkeypatch, membership, files):
    for name, text in files.items():
        write(f"cgroup/{name}", f"{text}\n")
    monkeypatch.setattr(cgroups, "_MOUNT", here / "cgroup")
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", write("membership", membership))
    monkeypatch.setattr(host_memory, "_limited_groups", host_memory._limited_groups.__wrapped__)
    assert (host_memory.room(), host_memory.kernel_kills()) == ((524 * MIB, GIB), 2)
    assert hardware.cores.__wrapped__() == 1


def test_a_cpu_only_torch_beside_a_gpu_is_named(monkeypatch, cards):
    machine = gpu_machine(cuda=None)
    monkeypatch.setattr(hardware, "look", lambda: machine)
    monkeypatch.setattr(diagnostics, "_failure", lambda code: None)
    assert [(f.check, "CPU-only" in f.detail) for f in diagnostics.examine() if f.status == "problem"] == [
        ("torch", True)
    ]
    with pytest.raises(InputError, match="CPU-only"):
        Inventory([Node("n", machine, 1, 1, None)], Options(Path(), device="cuda"), "the cluster", print)


def test_version_differences_ignore_build_tags():
    ours = hardware.look().versions | {"torch": "2.13.0+cpu", "peft": "0.22.0"}
    assert version_differences(ours | {"torch": "2.13.0", "peft": None}, ours) == "peft missing (here 0.22.0)"


def seen_by(cards, slots):
    def see(job, slot, error=None):
        result = TrialResult(
            Columns(status=Status.ERROR if error else Status.OK, error=error), slot=Slot("n", "node", slot)
        )
        return cards.see(job, result, devices=2 - len(slots))

    return see


def test_a_card_is_let_back_when_its_trials_fail_elsewhere_too():
    slots, jobs = set(), [Job(None) for _ in range(3)]
    fail = functools.partial(seen_by(quarantine.Quarantine(slots, pytest.fail), slots), error="bad setting")
    assert [fail(job, "a") for job in jobs] == [[], [], jobs]
    assert slots == {Slot("n", "node", "a")}
    assert [fail(job, "b") for job in jobs] == [[], [], []]
    assert slots == set()
    assert [fail(Job(None), "a") for _ in range(4)] == [[]] * 4 and slots == set()


def test_a_card_that_goes_bad_after_a_success_is_taken_out_of_use():
    slots, said, jobs = set(), [], [Job(None) for _ in range(3)]
    see = seen_by(quarantine.Quarantine(slots, said.append), slots)
    for error in (None, "bad setting", "bad setting", None, "bad setting", None):  # never three in a row
        assert see(Job(None), "a", error) == []
    assert [see(job, "a", "ECC error") for job in jobs] == [[], [], jobs]
    assert [see(job, "b") for job in jobs] == [[], [], []]
    assert slots == {Slot("n", "node", "a")} and len(said) == 1 and "ECC error" in said[0]


def test_a_searchs_probe_outlives_a_card_that_goes_bad_but_its_own_error_ends_it():
    slots, probe, wrong = set(), Job(None, awaited=True), Job(None, awaited=True)
    see = seen_by(quarantine.Quarantine(slots, print), slots)
    assert [see(Job(None), slot) for slot in "ab"] == [[], []]
    assert [see(wrong, slot, "bad setting") for slot in "ab"] == [[wrong], []]
    assert see(Job(None), "a") == []
    assert [see(probe, "a", "ECC error") for _ in range(3)] == [[probe]] * 3
    assert (see(probe, "b"), slots) == ([], {Slot("n", "node", "a")})
