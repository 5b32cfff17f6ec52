"""`for_torch`, and the kernels that each release of torch chooses."""

import pytest
import torch
from support import point_of, predicted_script, printed, trial_of, write

from orchestrator.errors import InputError
from orchestrator.prediction.kernels import releases, sdpa
from orchestrator.protocol.cards import GpuSpec
from orchestrator.units import MIB

pytestmark = pytest.mark.usefixtures("here")

SMALL = {"model": "qwen3-0.6b", "config": {"num_hidden_layers": 1, "vocab_size": 1024}, "predict": True}
LINEAR = "import torch\ntorch.nn.Linear(64, 64).cuda()(torch.ones(8, 64, device='cuda'))\n"


def peak(outcome):
    assert outcome.status == "ok", outcome.log.decode()
    return outcome.columns["peak_allocated_bytes"]


@pytest.mark.parametrize(
    ("capability", "width", "queries", "dropout", "kernels"),
    [
        ((9, 0), 64, 128, 0.1, "cudnn flash flash flash"),
        ((9, 0), 64, 128, 0.125, "cudnn cudnn cudnn cudnn"),
        ((9, 0), 160, 128, 0, "cudnn cudnn flash flash"),
        ((10, 3), 256, 128, 0, "flash flash cudnn cudnn"),
        ((10, 0), 64, 1, 0, "cudnn cudnn flash cudnn"),
        ((7, 5), 64, 128, 0, "math math efficient efficient"),
    ],
)
def test_the_release_picks_the_attention_kernel(monkeypatch, capability, width, queries, dropout, kernels):
    q = torch.empty(1, 8, queries, width, dtype=torch.float16, device="meta", requires_grad=True)
    k, chosen = q.new_empty(1, 2, 128, width), []
    gpu = GpuSpec.like("gpu", 2**35, capability)
    for minor in (11, 13, 14, 16):
        monkeypatch.setattr(releases, "current", releases.RELEASES[2, minor])
        chosen.append(sdpa.choose_backend(gpu, sdpa.get_default_priority(gpu), q, k, k, None, dropout, False))
    assert chosen == kernels.split()


def test_grouped_queries_fit_a_t4_from_2_14():
    for task in ("prefill", "train"):
        long = SMALL | {"dtype": "float32", "seq_len": 16384, "card": "t4"}
        assert [trial_of(task, for_torch=each, **long).status for each in ("2.13", "2.14.1")] == ["oom", "ok"]


def test_cublaslt_has_a_workspace_of_its_own_only_in_2_11_and_the_default_is_the_installed_torch():
    old, new, installed = (peak(predicted_script(LINEAR, for_torch=each)) for each in (2.11, 2.13, torch.__version__))
    assert old - new == MIB
    assert peak(predicted_script(LINEAR)) == installed


def test_a_script_sees_the_named_release():
    source = """
        import json, torch, triton

        x = torch.ones(4, 1024, 64, dtype=torch.bfloat16, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            dtype = torch.nn.functional.rms_norm(x, [64]).dtype
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
        print(json.dumps([str(dtype), triton.__version__[:3], torch.cuda.max_memory_allocated() < 4 * x.nbytes]))
    """
    assert printed(predicted_script(source, for_torch="2.11")) == ["torch.bfloat16", "3.6", False]
    assert printed(predicted_script(source, for_torch="2.14"))[:2] == ["torch.float32", "3.8"]


def test_a_release_after_the_rules_is_predicted_as_the_last_and_warned_of():
    known, later = (predicted_script(LINEAR, for_torch=each) for each in ("2.16", "2.20"))
    assert peak(known) == peak(later)
    assert "rules do not know" not in (known.columns["warnings"] or "")
    assert "rules do not know torch 2.20, so the kernels are those of 2.16" in later.columns["warnings"]


@pytest.mark.parametrize("value", ["latest", "2", 2.2, "1.13.1"])
def test_what_is_no_supported_version_is_refused(value):
    with pytest.raises(InputError, match="not a version of torch"):
        point_of("prefill", model="qwen3-0.6b", for_torch=value)


def test_a_point_that_names_no_version_keeps_its_id_and_its_columns():
    plain, null = point_of("prefill", model="qwen3-0.6b"), point_of("prefill", model="qwen3-0.6b", for_torch=None)
    assert plain.trial_id == null.trial_id and "for_torch" not in null.params


def test_a_task_or_a_script_that_has_the_name_keeps_it():
    source = """
        def declared(trial, for_torch: float = 1):
            return {"got": for_torch}

        def any_name(trial, **params):
            return {"got": params["for_torch"]}

        def metric(trial):
            return {"for_torch": 7}
    """
    tasks = write("own_name.py", source).resolve()
    outcome = trial_of(f"{tasks}:declared", predict=True, for_torch=2.99)
    assert outcome.metrics == {"got": 2.99} and "rules do not know" not in outcome.columns["warnings"]
    assert trial_of(f"{tasks}:any_name", predict=True, for_torch="mine").metrics == {"got": "mine"}
    assert trial_of(f"{tasks}:metric", predict=True).metrics == {"for_torch": 7}
    outcome = predicted_script("import sys\nprint(sys.argv[1])", args="{for_torch}", for_torch=2.99)
    assert printed(outcome) == 2.99 and "rules do not know" not in outcome.columns["warnings"]


def test_a_measured_row_says_that_it_is_not_for_the_named_version():
    row = trial_of("script", script=str(write("empty.py", "").resolve()), for_torch="2.99").columns
    assert f"measured on torch {torch.__version__}" in row["warnings"]


@pytest.mark.parametrize("task", ["prefill", "generate", "train"])
def test_flash_attention_2_takes_about_what_pytorchs_flash_kernel_does(task):
    point = SMALL | {"seq_len": 4096, "card": "a100-40gb"}
    package, own = (trial_of(task, attention=each, **point) for each in ("flash_attention_2", "sdpa"))
    assert peak(package) == pytest.approx(peak(own), rel=0.05)
    assert "PyTorch's own flash kernel" in package.columns["warnings"]


def test_flash_attention_2_leaves_out_padding_and_needs_an_ampere():
    source = """
        import torch, transformers

        config = transformers.LlamaConfig(vocab_size=8, hidden_size=256, num_attention_heads=4, num_hidden_layers=1)
        model = transformers.AutoModel.from_config(config, attn_implementation="flash_attention_2", dtype="float16")
        mask = (torch.arange(64) < torch.tensor([[64], [9]])).long().cuda()
        out = model.cuda()(mask, attention_mask=mask).last_hidden_state
        out.sum().backward()
        print(list(out.shape))
    """
    assert printed(predicted_script(source)) == [2, 64, 256]
    assert "needs an Ampere GPU" in predicted_script(source, card="t4").columns["error"]


def test_the_rules_know_the_installed_torch():
    assert tuple(map(int, torch.__version__.split(".")[:2])) in releases.RELEASES
