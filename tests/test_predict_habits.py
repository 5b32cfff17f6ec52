"""Things that people's scripts do beside training, each of which a prediction must follow or name."""

import pytest
from support import predicted_script, printed, trial_of, write

from orchestrator.units import MIB

pytestmark = pytest.mark.usefixtures("here")

START = """
        import json, os, pickle, torch
        from torch import nn
"""
MODEL = """
        model = nn.Linear(64, 64).cuda()
        x = torch.randn(8, 64, device="cuda")
"""


@pytest.mark.parametrize(
    "offloading",
    [
        "torch.autograd.graph.save_on_cpu()",
        "torch.autograd.graph.save_on_cpu(pin_memory=True)",
        "torch.autograd.graph.saved_tensors_hooks(lambda t: t.cpu() if t.is_cuda else t, lambda t: t.cuda())",
    ],
)
def test_offloaded_activations_leave_the_gpu_and_come_back_for_backward(offloading):
    source = f"""
        y = leaf = torch.randn(2**18, device="cuda", requires_grad=True)
        with {offloading}:
            for _ in range(8):
                y = y.tanh()
        after_forward = torch.cuda.memory_allocated()
        gradient = torch.ones_like(y)
        torch.cuda.reset_peak_memory_stats()
        y.backward(gradient)
        print(json.dumps([after_forward, torch.cuda.max_memory_allocated()]))
    """
    # In backward: the leaf, the result and its gradient; and a layer's saved output and its two gradients.
    assert printed(predicted_script(START + source)) == [2 * MIB, 6 * MIB]


def test_an_allocator_setting_in_the_script_counts_until_the_first_allocation():
    setting = "os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'expandable_segments:True'\n"
    work = "for size in (30, 50, 70): torch.empty(size * 2**20, dtype=torch.uint8, device='cuda')\n"
    early, late = (predicted_script(f"import os, torch\n{body}").columns for body in (setting + work, work + setting))
    given = predicted_script(
        f"import torch\n{work}", env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    ).columns
    figures = ("peak_reserved_bytes", "allocator_config")
    assert [early[name] for name in figures] == [given[name] for name in figures]
    assert [late[name] for name in figures] == [150 * MIB, None] and early["peak_reserved_bytes"] == 80 * MIB
    write("t.py", f"import os, torch\n{setting}def task(trial):\n    {work}")
    assert trial_of("t.py:task", predict=True).columns["peak_reserved_bytes"] == 80 * MIB


def test_data_parallel_on_one_gpu_needs_what_the_plain_model_does():
    steps = "\n        x.requires_grad_()\n        {}(x).sum().backward()"
    plain, wrapped = (predicted_script(START + MODEL + steps.format(m)) for m in ("model", "nn.DataParallel(model)"))
    assert wrapped.status == "ok", wrapped.log.decode()
    assert wrapped.columns["peak_allocated_bytes"] == pytest.approx(plain.columns["peak_allocated_bytes"], abs=4096)
    source = "print(json.dumps(str(nn.DataParallel(model)(torch.ones(2, 64)).device)))"
    assert printed(predicted_script(f"{START}{MODEL}\n        {source}")) == "cuda:0"


def test_legacy_tensor_types_make_and_move_tensors():
    source = """
        made = [
            torch.cuda.FloatTensor(3, 4), torch.cuda.LongTensor([1, 2]), torch.ones(3).type(torch.cuda.HalfTensor),
            torch.ones(2, dtype=torch.long).type(x.type()), x.type(torch.FloatTensor), x.type(torch.half),
        ]
        assert isinstance(x, torch.cuda.FloatTensor) and not isinstance(x.cpu(), torch.cuda.FloatTensor)
        print(json.dumps([[each.type().removeprefix("torch."), list(each.shape)] for each in made]))
    """
    assert printed(predicted_script(START + MODEL + source)) == [
        ["cuda.FloatTensor", [3, 4]],
        ["cuda.LongTensor", [2]],
        ["cuda.HalfTensor", [3]],
        ["cuda.FloatTensor", [2]],
        ["FloatTensor", [8, 64]],
        ["cuda.HalfTensor", [8, 64]],
    ]


def test_a_script_may_report_on_the_card_pickle_its_results_and_sample():
    source = """
        with torch.cuda.nvtx.range("step"):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            out = model(x)
        torch.cuda.reset_accumulated_memory_stats()
        print(torch.cuda.memory_summary(), torch.cuda.utilization(), torch.cuda.get_device_properties(0).uuid)
        print(int(start.elapsed_time(end)), torch.cuda.memory_snapshot())
        policy, noise = torch.distributions.Categorical(logits=out), torch.distributions.Normal(out, out.exp())
        (policy.log_prob(policy.sample()).sum() + noise.log_prob(noise.rsample()).sum()).backward()
        again = pickle.loads(pickle.dumps([out.detach().cpu(), out.detach()]))
        print(json.dumps([[str(each.device), list(each.shape)] for each in again]))
    """
    assert printed(predicted_script(START + MODEL + source)) == [["cpu", [8, 64]], ["cuda:0", [8, 64]]]


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("torch.jit._script.script(model)(x)", "TorchScript is predicted operator by operator"),
        ("x[(model(x)[:, 0].detach().cpu().numpy() < 0).nonzero()[0]]", "its elements are all equal"),
        ("model(x).sum().item()", "may have ended too soon"),
        ("assert model(x).sum().item() > 100", "they were made up"),
        ("import subprocess, sys; subprocess.run([sys.executable, '-c', '1/0'], check=True)", "has no GPU"),
    ],
)
def test_the_row_says_what_it_could_not_follow(line, warning):
    assert warning in predicted_script(f"{START}{MODEL}\n        {line}").columns["warnings"]


def test_a_benchmark_of_tritons_runs_its_function():
    source = """
        import triton
        triton.testing.do_bench(lambda: torch.empty(2**20, dtype=torch.uint8, device="cuda"))
    """
    assert predicted_script(START + source).columns["peak_allocated_bytes"] == 257 * MIB


def test_every_module_that_an_optimizer_trains_is_counted():
    source = """
        head = nn.Linear(64, 2).cuda()
        optimizer = torch.optim.SGD([*model.requires_grad_(False).parameters(), *head.parameters()], lr=0.1)
        head(model(x)).sum().backward()
        optimizer.step()
    """
    row = predicted_script(START + MODEL + source).columns
    assert (row["total_parameters"], row["trainable_parameters"]) == (65 * 66, 65 * 2)
