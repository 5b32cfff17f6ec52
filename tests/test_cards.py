"""Known cards, and a user's own."""

from pathlib import Path

import pytest
from support import point_of, rows, trial_of, write

from orchestrator.errors import InputError
from orchestrator.measure.version_warnings import get_version_warnings
from orchestrator.protocol.cards import CARDS, GpuSpec, cards_with_room, is_really, known_card

MIB = 2**20


def test_a_family_of_cards_is_offered_by_its_members():
    with pytest.raises(InputError, match=r"did you mean 'a100-40gb' or 'a100-80gb'\?$"):
        point_of("prefill", model="toy-llama", card="A100")
    assert point_of("prefill", model="toy-llama", card="H100").value("card") == "h100"


def test_every_card_is_in_the_manual():
    manual = (Path(__file__).parents[1] / "docs" / "sweeps.md").read_text()
    assert [card for card in CARDS if f"`{card}`" not in manual] == []


def test_ones_own_card_has_its_memory_and_the_kernels_of_its_like(here):
    """On torch 2.11, a T4 has no fused kernel for grouped-query attention, and an L4 has."""
    write(
        "s.yaml",
        """
        task: prefill
        params: {model: toy-llama, dtype: float16, seq_len: 2048, for_torch: "2.11"}
        grid:
          card:
            - t4
            - {name: roomy, memory: 2GiB, like: T4}
            - {name: newer, memory: 2GiB, like: l4}
            - {name: tight, memory: 700MiB, like: t4}
        expect:
          - {where: {card: "tight:700MiB:t4"}, status: oom}
        """,
    )
    t4, roomy, newer, tight = rows("predict", "s.yaml")
    assert (roomy["card"], roomy["cap_bytes"], tight["status"]) == ("roomy:2048MiB:t4", (2048 - 696) * MIB, "oom")
    assert t4["peak_allocated_bytes"] == roomy["peak_allocated_bytes"] > newer["peak_allocated_bytes"]
    assert (
        point_of(
            "prefill", model="toy-llama", dtype="fp16", seq_len=2048, for_torch="2.11", card="roomy:2GiB:t4"
        ).trial_id
        == (roomy["trial_id"])
    )


def test_ones_own_card_caps_a_measured_trial():
    row = trial_of("prefill", model="toy-llama", seq_len=8, steps=1, card="old:1GiB:t4").columns
    assert row["cap_bytes"] == (1024 - 696) * MIB
    assert "has no bfloat16" in row["warnings"]


@pytest.mark.parametrize(
    ("card", "problem"),
    [
        ({"name": "mine", "memory": "8GiB"}, "like: rtx-4090"),
        ("mine:8GiB:t4:fast", "is not a card"),
        ("mine:24:t4", "is too little"),
        ("mine:8GiB:t5", "unknown value 't5'"),
        ({"name": "a:b", "memory": "8GiB", "like": "t4"}, "cannot name a card"),
    ],
)
def test_a_bad_card_is_refused(card, problem):
    with pytest.raises(InputError, match=problem):
        point_of("prefill", model="toy-llama", card=card)


def test_a_card_that_shares_the_hosts_memory_says_so():
    assert "shares its memory" in trial_of("prefill", model="toy-llama", predict=True, card="gb10").columns["warnings"]


@pytest.mark.parametrize(
    ("gpu_name", "total_mib", "expected"),
    [
        ("NVIDIA A10", 22_587, "a10"),
        ("NVIDIA A10G", 22_513, "a10g"),
        ("NVIDIA A100-SXM4-40GB", 40_326, "a100-40gb"),
        ("NVIDIA L4", 22_518, "l4"),
        ("NVIDIA L40", 45_468, "l40"),
        ("NVIDIA L40S", 45_386, "l40s"),
        ("NVIDIA H20", 97_285, "h20"),
        ("NVIDIA H200", 143_155, "h200"),
        ("NVIDIA H200 NVL", 143_156, "h200-nvl"),
        ("NVIDIA B200", 182_631, "b200"),
        ("NVIDIA GB200", 188_733, "gb200"),
        ("NVIDIA GB300", 283_136, "gb300"),
        ("NVIDIA GeForce RTX 5070", 12_226, "rtx-5070"),
        ("NVIDIA GeForce RTX 5070 Ti", 15_808, "rtx-5070-ti"),
        ("NVIDIA RTX A4000", 16_117, "rtx-a4000"),
        ("NVIDIA RTX A5000", 24_248, "rtx-a5000"),
        ("NVIDIA RTX 4000 Ada Generation", 20_010, "rtx-4000-ada"),
        ("NVIDIA RTX PRO 4500 Blackwell", 32_133, "rtx-pro-4500"),
        ("NVIDIA RTX PRO 5000 Blackwell", 48_404, "rtx-pro-5000"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 97_250, "rtx-pro-6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 97_250, "rtx-pro-6000-workstation"),
    ],
)
def test_a_real_gpu_matches_exactly_one_card(gpu_name, total_mib, expected):
    total_bytes, card = total_mib * MIB, CARDS[expected]
    assert [name for name in CARDS if is_really(name, gpu_name, total_bytes)] == [expected]
    spec = GpuSpec.like(gpu_name, total_bytes, card.capability)
    assert (spec.timed_as, spec.multiprocessors) == (expected, card.multiprocessors)


@pytest.mark.parametrize(
    ("gpu_name", "total_mib", "nearest"),
    [
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", 97_250, "rtx-pro-6000-workstation"),
        ("NVIDIA RTX PRO 4500 Blackwell Server Edition", 32_133, "rtx-pro-4500"),
        ("NVIDIA RTX 4000 SFF Ada Generation", 20_010, "rtx-4000-ada"),
        ("NVIDIA H20-3e", 143_156, None),
    ],
)
def test_a_slower_variant_is_not_the_card(gpu_name, total_mib, nearest):
    assert known_card(gpu_name, total_mib * MIB) == nearest
    assert not any(is_really(name, gpu_name, total_mib * MIB) for name in CARDS)


@pytest.mark.parametrize(
    ("needed_gib", "expected"),
    [(10, "rtx-4070"), (18, "rtx-4000-ada"), (20, "l4"), (40, "a40"), (94, "rtx-pro-6000"), (270, "gb300")],
)
def test_advice_names_a_widely_available_card(needed_gib, expected):
    assert cards_with_room(needed_gib * 1024 * MIB, 1)[0] == expected


def test_advice_skips_only_cards_with_a_near_equivalent():
    suggested_sizes = [CARDS[name].total_bytes for name in cards_with_room(1, 1)]
    for card in CARDS.values():
        if not card.is_before_ampere and card.name != "gb10":
            assert min(abs(size / card.total_bytes - 1) for size in suggested_sizes) < 0.01, card.name


@pytest.mark.parametrize(
    ("card", "world_size", "torch_version", "expected"),
    [
        ("v100-16gb", 1, "2.15.0", "needs torch 2.14"),
        ("v100-16gb", 1, "2.14.1+cu126", None),
        ("t4", 1, "2.16.0", None),
        ("h100", 2, "2.15", "384 MiB that the cap leaves for NCCL is unverified"),
        ("h100", 2, "2.14", None),
        (None, 2, "2.16.0", None),
    ],
)
def test_a_card_warns_of_a_torch_version_that_breaks_its_assumptions(card, world_size, torch_version, expected):
    warnings = list(get_version_warnings(card, world_size, torch_version))
    assert [expected in text for text in warnings] == ([True] if expected else [])


@pytest.mark.parametrize(("for_torch", "has_warning"), [("2.14", False), ("2.15", True)])
def test_a_prediction_for_a_v100_warns_by_for_torch(for_torch, has_warning):
    row = trial_of("prefill", model="toy-llama", dtype="fp16", predict=True, card="v100-16gb", for_torch=for_torch)
    assert ("does not run on a real v100-16gb" in (row.columns["warnings"] or "")) == has_warning
