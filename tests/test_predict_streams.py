"""Each CUDA stream has a cache of its own."""

import pytest
from support import predicted_script, printed

from orchestrator.units import MIB

pytestmark = pytest.mark.usefixtures("here")

START = """
        import json, torch

        side, reserved = torch.cuda.Stream(), []

        def block():
            return torch.empty(40 * 2**20, dtype=torch.uint8, device="cuda")

        def look():
            reserved.append(torch.cuda.memory_reserved() // 2**20)
"""
END = "\n        print(json.dumps(reserved))"
both_allocators = pytest.mark.parametrize(
    "env", [{}, {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}], ids=["segments", "expandable"]
)


@both_allocators
def test_a_block_that_one_stream_has_freed_serves_no_other(env):
    source = """
        for stream in (None, None, side, side, torch.cuda.Stream(), None):
            with torch.cuda.stream(stream):
                block()
            look()
        torch.cuda.empty_cache()
        look()
    """
    assert printed(predicted_script(START + source + END, env=env)) == [40, 40, 80, 80, 120, 120, 0]


@both_allocators
def test_other_streams_caches_are_given_back_before_an_oom(env):
    source = """
        block()
        with torch.cuda.stream(side):
            block()
    """
    row = predicted_script(START + source, env=env, memory_limit="60MiB").columns
    assert (row["status"], row["peak_reserved_bytes"]) == ("ok", 40 * MIB)


def test_a_block_that_another_stream_used_is_held_until_the_host_waits():
    source = """
        block().record_stream(side)
        kept = block()
        look()
        torch.cuda.synchronize()
        block().record_stream(torch.cuda.current_stream())
        block()
        look()
    """
    outcome = predicted_script(START + source + END)
    assert printed(outcome) == [80, 80]
    assert outcome.columns["peak_allocated_bytes"] == 80 * MIB
    assert "may get it back sooner" in outcome.columns["warnings"]


def test_backward_runs_on_the_stream_of_its_forward():
    source = """
        class Look(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())

            @staticmethod
            def backward(ctx, grad):
                on_side.append(torch.cuda.current_stream() == side)
                return grad.clone()

        on_side = []
        x = Look.apply(torch.ones(4, device="cuda", requires_grad=True))
        with torch.cuda.stream(side):
            x = Look.apply(x)
        Look.apply(x).sum().backward()
        print(json.dumps([*on_side, torch.cuda.current_stream() == side]))
    """
    assert printed(predicted_script(START + source)) == [False, True, False, False]


def test_batches_come_from_workers_through_pinned_memory_on_a_side_stream():
    source = """
        rows = torch.utils.data.TensorDataset(torch.arange(8), torch.zeros(8, 2**18))
        loader = torch.utils.data.DataLoader(rows, 4, num_workers=2, pin_memory=True, multiprocessing_context="fork")
        sums = []
        for ids, x in loader:
            with torch.cuda.stream(side):
                ids, x = ids.cuda(non_blocking=True), x.cuda(non_blocking=True)
            torch.cuda.current_stream().wait_stream(side)
            sums.append(ids.sum().item())
        print(json.dumps(sums))
    """
    outcome = predicted_script(START + source)
    assert printed(outcome) == [6, 22]
    assert outcome.columns["peak_allocated_bytes"] // MIB == 4
