"""The kernel rules: each alone, and all against the allocations that a real GPU made for tests/kernel_cases.py."""

import json
from itertools import accumulate

import kernel_cases
import pytest
import torch
from support import DATA, trial_of

from orchestrator.prediction.kernels import sdpa
from orchestrator.prediction.kernels.allocations import CACHED_WORKSPACE, FREE, OUTPUT, TEMPORARY, KernelAllocations
from orchestrator.prediction.kernels.rules import RULES
from orchestrator.protocol.cards import GpuSpec

RECORDED = json.loads((DATA / "kernels.json").read_text())


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def actions(name, *args, card="h200"):
    allocs = KernelAllocations(GpuSpec.of(card), [getattr(torch.ops.aten, name)(*args)])
    RULES[name](allocs, *args)
    return [(action.kind, action.size) for action in allocs.finish()]


def test_every_rule_is_for_an_operator_that_exists():
    assert [name for name in RULES if not hasattr(torch.ops.aten, name)] == []


def test_a_product_copies_only_what_cublas_cannot_read():
    assert actions("mm", meta(8, 4).t(), meta(8, 20)[:, :10], card="t4") == [
        (OUTPUT, 80),
        (CACHED_WORKSPACE, 8_519_680),
    ]
    assert actions("mm", meta(4, 8), meta(8, 20)[:, ::2]) == [
        (OUTPUT, 80),
        (TEMPORARY, 160),
        (CACHED_WORKSPACE, 2**25),
        (FREE, 0),
    ]


@pytest.mark.parametrize(
    ("image", "weight", "stride", "dtype", "on_an_h100"),
    [
        ((24, 192, 80, 80), (192, 192, 3, 3), 2, torch.bfloat16, 74_391_699),
        ((24, 96, 80, 80), (192, 96, 1, 1), 1, torch.bfloat16, 0),
        ((24, 3, 160, 160), (48, 3, 5, 5), 1, torch.bfloat16, 68_832_016),
        ((24, 3, 160, 160), (48, 3, 5, 5), 1, torch.float32, 0),
        ((4, 3, 512, 512), (64, 3, 3, 3), 1, torch.float16, 0),
    ],
)
def test_which_convolutions_have_a_workspace(image, weight, stride, dtype, on_an_h100):
    settings = ([stride] * 2, [weight[-1] // 2] * 2, [1, 1], False, [0, 0], 1)
    made = actions("convolution", meta(*image, dtype=dtype), meta(*weight, dtype=dtype), None, *settings)
    assert sum(size for kind, size in made if kind == TEMPORARY) == pytest.approx(on_an_h100, abs=512)


@pytest.mark.parametrize(
    ("card", "dtype", "groups", "masked", "kernel"),
    [
        ("h100", torch.bfloat16, 2, True, "cudnn"),
        ("a100-80gb", torch.bfloat16, 2, False, "flash"),
        ("rtx-4090", torch.bfloat16, 8, True, "efficient"),
        ("t4", torch.float16, 8, False, "efficient"),
        ("t4", torch.float16, 2, False, "math"),
        ("h100", torch.float32, 2, False, "math"),
    ],
)
def test_the_card_picks_the_attention_kernel(card, dtype, groups, masked, kernel):
    q, k = meta(1, 8, 128, 64, dtype=dtype), meta(1, groups, 128, 64, dtype=dtype)
    mask = meta(1, 1, 128, 128, dtype=torch.bool) if masked else None
    gpu = GpuSpec.of(card)
    assert sdpa.choose_backend(gpu, sdpa.get_default_priority(gpu), q, k, k, mask, 0.0, not masked) == kernel


def peak(trace):
    sizes = [-(-event // 512) * 512 for event in trace if event > 0]
    allocations = iter(sizes)
    return max(accumulate((next(allocations) if event > 0 else -sizes[-event - 1] for event in trace), initial=0))


def test_the_rules_allocate_what_an_h200_did():
    outcome = trial_of(f"{DATA / 'predicted_tasks.py'}:kernel_traces", predict=True, for_torch="2.11")
    assert outcome.status == "ok", outcome.columns["error"]
    traces = json.loads(outcome.files["traces.json"])
    assert traces.keys() == kernel_cases.CASES.keys() == RECORDED.keys() - {""}
    for name, trace in traces.items():
        if "convolution" in name and "depthwise" not in name:  # cuDNN's workspaces are estimated, and the row says so
            assert peak(trace) == pytest.approx(peak(RECORDED[name]), rel=0.02), name
            continue
        assert peak(trace) == pytest.approx(peak(RECORDED[name]), abs=8192), name
        if name not in ("layer norm of many rows", "sort of 4 rows", "sort of 200 rows"):
            assert [size for size in trace if size > 2**20] == [size for size in RECORDED[name] if size > 2**20], name
    assert "estimated" in outcome.columns["warnings"]
