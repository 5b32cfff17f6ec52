"""Settings and torch releases that change what a kernel allocates: workspaces, determinism and attention priority."""

import pytest
import torch
from support import predicted_script, printed
from test_predict_kernels import actions, meta

from orchestrator.prediction.kernels import releases, sdpa
from orchestrator.prediction.kernels.allocations import CALL_WORKSPACE, FREE, OUTPUT, TEMPORARY, KernelAllocations
from orchestrator.prediction.kernels.rules import RULES
from orchestrator.protocol.cards import GpuSpec
from orchestrator.units import MIB

pytestmark = pytest.mark.usefixtures("here")

# `measure` returns by how many MiB a call raises the peak and the allocated memory, without its result.
PREAMBLE = """
        import json, torch

        def measure(function, *args, **kwargs):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            function(*args, **kwargs)
            peak, after = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
            return [(peak - before) >> 20, (after - before) >> 20]

        x = torch.randn(64, 64, device="cuda")
"""


def select_release(monkeypatch, minor):
    monkeypatch.setattr(releases, "current", releases.RELEASES[2, minor])


@pytest.mark.parametrize(
    ("for_torch", "env", "expected"),
    [
        ("2.11", {}, [[33, 33], [0, 0], [0, 0]]),
        ("2.14", {}, [[32, 32], [0, 0], [0, 0]]),
        ("2.16", {}, [[1, 0], [32, 0], [32, 0]]),
        ("2.16", {"TORCH_CUBLAS_WORKSPACE_CACHE": "1"}, [[32, 32], [0, 0], [0, 0]]),
    ],
)
def test_blas_workspaces_are_freed_after_each_call_from_2_15(for_torch, env, expected):
    source = """
        linear = measure(torch.nn.functional.linear, x, x, x[0])
        print(json.dumps([linear, measure(torch.matmul, x, x), measure(torch.matmul, x, x)]))
    """
    assert printed(predicted_script(PREAMBLE + source, for_torch=for_torch, card="h100", env=env)) == expected


def test_a_call_workspace_at_the_peak_has_the_kind_workspace():
    source = """
        x @ x
        held = torch.empty(2**18, device="cuda")
        x @ x  # the second call is replayed from the first
    """
    groups = predicted_script(PREAMBLE + source, for_torch="2.16", card="h100").allocations.groups
    assert (groups[0].kind, groups[0].bytes) == ("workspace", 32 * MIB)


@pytest.mark.skipif(not hasattr(torch.backends.cuda, "cublas_workspace_size"), reason="needs torch 2.13 or later")
@pytest.mark.parametrize(
    ("for_torch", "expected"), [("2.16", [[1, 0], [64, 0], [2, 0]]), ("2.14", [[1, 1], [64, 63], [0, 0]])]
)
def test_a_script_sets_the_workspace_size(for_torch, expected):
    source = """
        assert torch.backends.cuda.cublas_workspace_size() == 32 << 20
        results = []
        for size in (1, 64, 2):
            assert torch.backends.cuda.cublas_workspace_size(size << 20) == size << 20
            results.append(measure(torch.matmul, x, x))
        print(json.dumps(results))
    """
    assert printed(predicted_script(PREAMBLE + source, for_torch=for_torch, card="h100")) == expected


def test_deterministic_flash_backward_has_an_accumulator_for_each_split():
    source = """
        q = torch.randn(1, 8192, 8, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True).transpose(1, 2)
        peaks = []
        for mode, warn_only in ((False, False), (True, True), (True, False)):
            torch.use_deterministic_algorithms(mode, warn_only=warn_only)
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
                out = torch.nn.functional.scaled_dot_product_attention(q, q, q)
            peaks.append(measure(torch.autograd.grad, out, q, out.detach())[0])
        print(json.dumps(peaks))
    """
    # Three gradients of 16 MiB, and 1 or ceil(132 / 8) accumulators of 32 MiB.
    assert printed(predicted_script(PREAMBLE + source, card="h100")) == [48 + 32, 48 + 32, 48 + 17 * 32]


def test_an_unmodelled_deterministic_kernel_warns():
    source = """
        rows, index = torch.randn(4096, 128, device="cuda"), torch.arange(4096, device="cuda")
        rows.index_add(0, index, rows)
        torch.use_deterministic_algorithms(True)
        rows.index_add(0, index, rows)
    """
    assert "use_deterministic_algorithms, index_add" in predicted_script(PREAMBLE + source).columns["warnings"]


@pytest.mark.parametrize("card", ["h100", "l4"])
def test_the_attention_priority_of_sdpa_kernel_is_followed(card):
    source = """
        from torch.nn.attention import SDPBackend, sdpa_kernel

        q = torch.randn(1, 8, 2048, 64, dtype=torch.bfloat16, device="cuda")
        attend = lambda: measure(torch.nn.functional.scaled_dot_product_attention, q, q, q)[0]
        peaks = [attend()]
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
            peaks.append(attend())
        print(json.dumps([*peaks, attend()]))
    """
    before, math_first, after = printed(predicted_script(PREAMBLE + source, card=card))
    assert before == after == 2 and math_first > 2 * 128  # two float32 score matrices of 128 MiB


@pytest.mark.parametrize(
    ("width", "start", "expected"),
    [(72, 4, "efficient efficient efficient"), (72, 1, "efficient math math"), (66, 0, "efficient efficient math")],
)
def test_efficient_attention_needs_aligned_inputs(monkeypatch, width, start, expected):
    q, gpu = meta(1, 8, 128, width, dtype=torch.float32)[..., start : start + 64], GpuSpec.of("l4")
    backends = []
    for minor in (12, 13, 16):
        select_release(monkeypatch, minor)
        backends.append(sdpa.choose_backend(gpu, sdpa.get_default_priority(gpu), q, q, q, None, 0.0, False))
    assert backends == expected.split()


def test_an_outer_product_needs_no_workspace(monkeypatch):
    select_release(monkeypatch, 16)
    assert actions("bmm", meta(2, 4, 1), meta(2, 1, 8)) == [(OUTPUT, 128)]
    assert actions("bmm", meta(2, 4, 2), meta(2, 2, 8)) == [(OUTPUT, 128), (CALL_WORKSPACE, 32 * MIB), (FREE, 0)]


@pytest.mark.parametrize(
    ("minor", "card", "k", "has_temporary"),
    [(16, "h100", 64, False), (16, "h100", 50, True), (16, "l4", 64, True), (14, "h100", 64, True)],
)
def test_the_compiled_topk_allocates_only_its_results(monkeypatch, minor, card, k, has_temporary):
    select_release(monkeypatch, minor)
    scores = meta(512, 32768)
    allocs = KernelAllocations(GpuSpec.of(card), scores.topk(k))
    RULES["topk"](allocs, scores, k)
    assert any(action.kind == TEMPORARY for action in allocs.finish()) == has_temporary


@pytest.mark.parametrize(("for_torch", "expected_mib"), [("2.11", 16), ("2.16", 0)])
def test_the_gradient_of_a_mean_is_a_view_from_2_16(for_torch, expected_mib):
    source = """
        rows = torch.randn(1024, 4096, device="cuda", requires_grad=True)
        means = [rows.mean(), rows.mean(-1, keepdim=True), rows.mean([0])]
        assert torch.func.grad(torch.mean)(x).shape == x.shape
        print(json.dumps([measure(torch.autograd.grad, mean, rows, mean.detach())[0] for mean in means]))
    """
    assert printed(predicted_script(PREAMBLE + source, for_torch=for_torch)) == [expected_mib] * 3


@pytest.mark.parametrize(("for_torch", "expected_mib"), [("2.11", 16), ("2.16", 48)])
def test_the_gradient_of_a_logistic_loss_is_computed_in_place(for_torch, expected_mib):
    source = """
        logits = torch.randn(1024, 4096, device="cuda", requires_grad=True)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, logits.detach())
        print(measure(torch.autograd.grad, loss, logits)[0])
    """
    assert printed(predicted_script(PREAMBLE + source, for_torch=for_torch)) == expected_mib
