"""What only a real GPU can show."""

import pickle
import subprocess
import sys

import pytest
from support import assert_breakdown_is_sound, rows, trial_of, vramsweep, write

from orchestrator.protocol.cards import known_card

pytestmark = pytest.mark.gpu

ALLOCATOR = ("weights_bytes", "load_peak_bytes", "peak_allocated_bytes", "peak_reserved_bytes")
TASKS = """
    import torch

    def device_assert(trial):
        with trial.stage("lookup"):
            torch.zeros(4, device=trial.device)[torch.tensor([9], device=trial.device)].item()

    def fill(trial, share: float):
        total = torch.cuda.mem_get_info()[1]
        with trial.stage("fill"):
            torch.empty(int(total * share), dtype=torch.uint8, device=trial.device)

    def resets(trial):
        torch.empty(2**28, dtype=torch.uint8, device=trial.device)
        torch.cuda.reset_peak_memory_stats()
        torch.accelerator.reset_peak_memory_stats()

    def catches(trial):
        try:
            torch.empty(2**31, dtype=torch.uint8, device=trial.device)
        except torch.OutOfMemoryError:
            pass

    def convolves(trial):
        torch.backends.cudnn.benchmark = True
        x = torch.randn(32, 64, 128, 128, device=trial.device)
        torch.nn.Conv2d(64, 64, 5, padding=2, bias=False).to(trial.device)(x)
        return {"refused": torch.cuda.memory_stats()["num_ooms"]}

    def busy(trial):
        x = torch.randn(8192, 8192, device=trial.device, dtype=torch.bfloat16)
        trial.measure(lambda: [x @ x for _ in range(200)] and None)
"""


def test_failures_and_nf4_leave_nothing_for_the_next_trial(here):
    write("mine.py", TASKS)
    write(
        "sweep.yaml",
        """
        params: {model: qwen3-0.6b}
        cases:
          - {task: prefill, repeat: before}
          - {task: prefill, batch_size: 4096, seq_len: 32768}
          - {task: prefill, quantization: nf4}
          - {task: prefill, repeat: after-oom-and-nf4}
          - {task: "mine.py:device_assert"}
          - {task: train, method: lora, repeat: 1}
          - {task: train, method: lora, repeat: 2}
        """,
    )
    done = vramsweep("run", "sweep.yaml", code=1)
    assert "afresh" not in done.stderr  # bitsandbytes and peft were imported ahead, and the forks still work
    before, oom, nf4, after, asserted, first, second = rows("show", "results/sweep")[:7]
    assert (oom["status"], nf4["status"]) == ("oom", "ok")
    assert (asserted["status"], asserted["stage"]) == ("error", "lookup")
    assert "device-side assert" in asserted["error"]
    assert [before[name] for name in ALLOCATOR] == [after[name] for name in ALLOCATOR]
    assert [first[name] for name in ALLOCATOR] == [second[name] for name in ALLOCATOR]


def test_a_device_side_assert_leaves_nothing_in_its_own_server(here):
    write(
        "mixed.py",
        """
        import torch
        from orchestrator.sweep.locate import presets
        from orchestrator.tasks.prefill import prefill

        def task(trial, what: str):
            if what == "assert":
                torch.zeros(4, device=trial.device)[torch.tensor([9], device=trial.device)].item()
            size = {"batch_size": 4096, "seq_len": 32768} if what == "oom" else {}
            prefill(trial, str(presets()["qwen3-0.6b"]), quantization="nf4" if what == "nf4" else "none", **size)
        """,
    )
    ends = [
        trial_of("mixed.py:task", device="cuda", what=what).columns for what in ("ok", "oom", "assert", "nf4", "ok")
    ]
    assert [end["status"] for end in ends] == ["ok", "oom", "error", "ok", "ok"]
    assert [ends[0][name] for name in ALLOCATOR] == [ends[-1][name] for name in ALLOCATOR]


def test_a_module_that_opens_cuda_is_imported_by_each_trial(here):
    write("eager.py", "import torch\nX = torch.ones(2**20, device='cuda')\ndef task(trial): return {'sum': X.sum()}\n")
    first, second = (trial_of("eager.py:task", device="cuda", repeat=n) for n in (1, 2))
    assert "initialises CUDA" in first.notes[0]
    assert first.columns["sum"] == second.columns["sum"] == 2**20


def test_weights_gradients_optimizer_and_context_have_their_true_sizes():
    row = trial_of("train", device="cuda", model="qwen3-0.6b", seq_len=16).columns
    assert_breakdown_is_sound(row)
    assert row["other_weights_bytes"] == row["weights_bytes"]
    trained = 2 * row["trainable_parameters"]
    assert row["gradient_bytes"] == pytest.approx(trained, rel=0.01)
    assert row["optimizer_bytes"] == pytest.approx(2 * trained, rel=0.01)
    assert 2**28 < row["peak_device_bytes"] - row["peak_reserved_bytes"] < 2**31


@pytest.mark.parametrize(("task", "extra"), [("prefill", {}), ("generate", {"new_tokens": 4})])
def test_the_kv_cache_is_counted(task, extra):
    row = trial_of(task, device="cuda", model="qwen3-0.6b", seq_len=2048, **extra).columns
    assert row["kv_cache_bytes"] == 2 * 28 * 8 * 128 * 2048 * 2


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "float32", "autocast": "float16"},
        {"method": "qlora", "quantization": "fp4", "autocast": "bfloat16", "accumulation": 2},
        {"optimizer": "adamw-8bit"},
        {"optimizer": "paged-adamw-8bit"},
        {"optimizer": "adamw-fused"},
        {"optimizer": "adafactor"},
        {"compile": True},
    ],
    ids=str,
)
def test_training_settings_run(settings):
    row = trial_of("train", device="cuda", model="toy-llama", seq_len=64, **settings).columns
    assert row["status"] == "ok", row["error"]
    assert row["peak_allocated_bytes"] > row["weights_bytes"]
    assert (row["compile_s"] is not None) == ("compile" in settings)


def test_a_task_that_resets_the_peaks_hides_nothing(here):
    write("resetting.py", TASKS)
    assert trial_of("resetting.py:resets", device="cuda").columns["peak_allocated_bytes"] == 2**28


def test_only_the_ooms_that_reach_the_task_are_counted(here):
    write("catching.py", TASKS)
    caught = trial_of("catching.py:catches", device="cuda", memory_limit="1GiB").columns
    assert (caught["status"], caught["caught_ooms"]) == ("ok", 1)
    tight = trial_of("catching.py:convolves", device="cuda", memory_limit="280MiB").columns  # it needs 256 MiB
    assert (tight["status"], tight["caught_ooms"]) == ("ok", 0)
    if not tight["refused"]:
        pytest.skip("cuDNN asked for no workspace that was too large")


def test_energy_is_read_over_the_timed_steps(here):
    write("working.py", TASKS)
    row = trial_of("working.py:busy", device="cuda", steps=8).columns
    assert 30 < row["step_energy_j"] / row["step_s"] < 1500
    assert row["throttled"] is not None


def test_an_oom_caused_by_a_neighbour_is_flagged_and_not_reused(here):
    write("mine.py", TASKS)
    hold = "import torch; x = torch.empty(2**32, dtype=torch.uint8, device='cuda'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as neighbour:
        neighbour.stdout.readline()
        crowded, hopeless = rows("run", "mine.py:fill", "share=0.97,2")
        neighbour.communicate(b"\n")
    alone, again = rows("run", "mine.py:fill", "share=0.97,2")
    assert again["row_id"] == hopeless["row_id"]
    assert (crowded["status"], crowded["neighbour_oom"], hopeless["neighbour_oom"]) == ("oom", True, False)
    assert crowded["neighbour_bytes"] > 2**32
    assert (alone["status"], alone["neighbour_bytes"] < 2**26) == ("ok", True)


def test_an_oom_trial_has_a_snapshot(here):
    (row,) = rows("run", "train", "model=qwen3-0.6b", "memory_limit=2GiB", "--snapshot")
    snapshot = pickle.loads((here / "results/train/files" / row["row_id"] / "snapshot.pickle").read_bytes())
    assert row["status"] == "oom" and "oom" in {event["action"] for event in snapshot["device_traces"][0]}


def test_an_allocator_without_a_record_says_why_there_is_no_snapshot(here):
    settings = ("model=toy-llama", "seq_len=64", "env.PYTORCH_ALLOC_CONF=backend:cudaMallocAsync")
    (row,) = rows("run", "train", *settings, "--snapshot")
    assert row["status"] == "ok" and "no snapshot was saved" in row["warnings"]


def test_the_largest_lora_batch_under_8_gib(here):
    settings = ("model=tinyllama-1.1b-chat", "method=lora", "seq_len=512", "memory_limit=8GiB")
    (answer,) = rows("fit", "train", *settings, "--largest", "batch_size")
    assert (answer["largest"], answer["first_oom"], answer["limited_by"]) == (4, 5, "memory")


def test_a_staged_load_gives_the_same_weights_and_the_same_figures(here):
    source = """
        import torch
        from orchestrator.tasks import staging
        from orchestrator.tasks.models import load_model

        def task(trial, folder: str):
            pinned, upload = [], staging._Stager.upload
            staging._Stager.upload = lambda self, *args: pinned.append(self._memory.is_pinned()) or upload(self, *args)
            model, _ = load_model(trial, folder, "pretrained")
            stored = type(model).from_pretrained(folder, dtype=torch.bfloat16).state_dict()
            same = all(torch.equal(tensor.cpu(), stored[name]) for name, tensor in model.state_dict().items())
            return {"same": same, "staged": any(pinned)}
    """
    save = """
        from transformers import LlamaConfig, LlamaForCausalLM
        sizes = LlamaConfig(hidden_size=1024, intermediate_size=2750, num_hidden_layers=2, vocab_size=10_001)
        LlamaForCausalLM(sizes).bfloat16().save_pretrained("model")
    """
    write("t.py", source)
    subprocess.run([sys.executable, write("save.py", save)], check=True)
    plain, staged = rows("run", "t.py:task", "folder=model", "env.OMP_NUM_THREADS=1,4")
    assert [(row["same"], row["staged"]) for row in (plain, staged)] == [(True, False), (True, True)]
    for name in (*ALLOCATOR, "peak_device_bytes"):
        assert plain[name] == staged[name], name
    (threaded,) = rows("run", "t.py:task", "folder=model", "env.OMP_NUM_THREADS=4", "env.HF_DEACTIVATE_ASYNC_LOAD=0")
    assert threaded["same"]


def test_an_allocator_setting_in_a_script_counts_as_it_does_under_python(here):
    source = """
        import os
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        import torch
        for size in (30, 50, 70):
            torch.empty(size * 2**20, dtype=torch.uint8, device="cuda")
        print(torch.cuda.max_memory_reserved())
    """
    plain = subprocess.run([sys.executable, write("s.py", source)], capture_output=True, check=True)
    assert trial_of("script", script="s.py", device="cuda").columns["peak_reserved_bytes"] == int(plain.stdout)


def test_real_ranks_under_nccl_hold_what_emulated_peers_do(here):
    words = ["run", "train", "model=smollm2-135m", "world_size=2", "parallel=fsdp", "peers=real,emulated", "steps=1"]
    real, emulated = rows(*words, "--gpus", "1", "--per-gpu", "2", "--out", "o")
    assert (real["status"], real["shared"], emulated["peers_emulated"]) == ("ok", True, True)
    assert [real[name] for name in ALLOCATOR] == [emulated[name] for name in ALLOCATOR]
    assert real["sharded_weights_bytes"] == pytest.approx(real["total_parameters"], rel=0.02)  # half, at two bytes
    assert_breakdown_is_sound(real)
    assert emulated["cap_bytes"] < emulated["gpu_total_bytes"] - 2**30


def test_the_largest_groups_of_a_lora_step_are_the_same_measured_and_predicted():
    point = {"model": "qwen3-0.6b", "method": "lora", "batch_size": 2, "seq_len": 1024}
    measured = trial_of("train", device="cuda", **point)
    card = known_card(measured.columns["gpu_name"], measured.columns["gpu_total_bytes"])
    predicted = trial_of("train", predict=True, card=card, **point)
    assert measured.allocations.groups[:10] == predicted.allocations.groups[:10]
    assert sum(group.bytes for group in measured.allocations.groups) == measured.columns["peak_allocated_bytes"]
    workspaces = [[g.bytes for g in each.allocations.groups if g.kind == "workspace"] for each in (measured, predicted)]
    assert workspaces[0] == workspaces[1]


def test_an_oom_says_what_filled_the_card():
    outcome = trial_of("train", device="cuda", model="qwen3-0.6b", method="lora", seq_len=4096, memory_limit="4GiB")
    assert outcome.status == "oom"
    assert sum(group.bytes for group in outcome.allocations.groups) == pytest.approx(4 * 2**30, rel=0.05)
    assert outcome.allocations.groups[0].line or outcome.allocations.groups[0].kind == "weights"
    assert sum(group.bytes for group in outcome.allocations.groups if group.kind == "saved_for_backward") > 2 * 2**30


@pytest.mark.parametrize("first", ["pass", "torch.cuda.memory._record_memory_history()"])
def test_a_block_has_its_line_in_a_script_with_no_suffix_and_among_native_frames(here, first):
    source = f"""
        import torch
        weight = torch.ones(8, device="cuda", requires_grad=True)
        optimizer = torch.optim.SGD([weight])
        while True:
            {first}
            torch.ones(2**24, device="cuda")
            weight.sum().backward()
            optimizer.step()
    """
    script = write("train", source)
    number = next(n for n, text in enumerate(script.read_text().splitlines(), 1) if "2**24" in text)
    largest = trial_of("script", script="train", device="cuda").allocations.groups[0]
    assert (largest.line, largest.bytes) == (f"train:{number}", 2**26)
