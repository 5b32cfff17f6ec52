"""The cards that the parameter `card` can name, and the facts about a GPU that its memory depends on."""

import dataclasses
import re
from dataclasses import dataclass
from functools import cache

from ..units import MIB

# What a process holds outside PyTorch's allocator: context, kernel code, library handles. 695 MiB was measured on an
# H200 after a prefill. One figure serves every host, so that an emulated verdict does not depend on where it ran.
OUTSIDE_BYTES = 696 * MIB
# What NCCL adds to that in a trial of several ranks. It held 308 to 382 MiB on an H100, with its socket transport.
NCCL_BYTES = 384 * MIB
# The last torch release with the process group that was measured. In later ones, the backend `nccl` is a new one.
NCCL_LAST_TORCH = "2.14"
# More than this in use means that another process is on the card. An idle one shows a few MiB.
NEIGHBOUR_BYTES = 64 * MIB
# A prediction that names no card is for this one's kernels.
DEFAULT_CARD = "h200"
_SAME_SIZE = 0.05  # a card's memory varies a little with its driver and with ECC


@dataclass(frozen=True)
class GpuSpec:
    """A model of GPU, as opposed to one that is installed in a machine."""

    name: str
    total_bytes: int  # as CUDA reports it, which is less than the nominal size
    capability: tuple[int, int]
    multiprocessors: int
    bandwidth_gb_per_s: int  # transformers chooses a kernel for experts by it

    @classmethod
    def of(cls, card: str | None) -> "GpuSpec":
        """A known card, or one of the user's own, as `own_card` writes it."""
        if not card or card in CARDS:
            return CARDS[card or DEFAULT_CARD]
        _, memory, like = card.split(":")
        return dataclasses.replace(CARDS[like], name=card, total_bytes=int(memory.removesuffix("MiB")) * MIB)

    @classmethod
    def like(cls, name: str, total_bytes: int, capability: tuple[int, int]) -> "GpuSpec":
        """A real GPU, with its other fields from the known card of that name, or else from the nearest in size."""
        named = known_card(name, total_bytes)
        near = min(
            CARDS.values(),
            key=lambda card: (card.name != named, card.capability != capability, abs(card.total_bytes - total_bytes)),
        )
        return dataclasses.replace(near, name=name, total_bytes=total_bytes, capability=capability)

    @property
    def timed_as(self) -> str:
        """The known card whose speed this one has: itself, or the one that it was made like."""
        if (card := self.name.rpartition(":")[2]) in CARDS:
            return card
        if named := known_card(self.name, self.total_bytes):  # an L40 and an L40S differ in no field
            return named
        traits = (self.bandwidth_gb_per_s, self.multiprocessors)
        return next(card.name for card in CARDS.values() if (card.bandwidth_gb_per_s, card.multiprocessors) == traits)

    @property
    def is_before_ampere(self) -> bool:
        """Such a GPU has neither bfloat16 nor flash attention."""
        return self.capability < (8, 0)

    @property
    def cap_bytes(self) -> int:
        """What is left for the allocator."""
        return self.total_bytes - OUTSIDE_BYTES


# Each total is the lowest that was seen in public Linux logs, but for the RTX 3080's: that is 3% under its total on
# Windows, as other GeForce cards' are. Workstation cards have ECC off, where it is optional. A total with a comment in
# GiB was converted from a log that rounds it to that figure.
CARDS = {
    card.name: card
    for card in (
        GpuSpec("v100-16gb", 16_130 * MIB, (7, 0), 80, 897),
        GpuSpec("v100-32gb", 32_510 * MIB, (7, 0), 80, 897),
        GpuSpec("t4", 14_912 * MIB, (7, 5), 40, 320),
        GpuSpec("l4", 22_518 * MIB, (8, 9), 58, 300),
        GpuSpec("a10g", 22_587 * MIB, (8, 6), 80, 600),
        GpuSpec("a10", 22_513 * MIB, (8, 6), 72, 600),
        GpuSpec("a40", 45_416 * MIB, (8, 6), 84, 696),
        GpuSpec("l40s", 45_467 * MIB, (8, 9), 142, 864),
        GpuSpec("l40", 45_386 * MIB, (8, 9), 142, 864),
        GpuSpec("a100-40gb", 40_326 * MIB, (8, 0), 108, 1555),
        GpuSpec("a100-80gb", 81_151 * MIB, (8, 0), 108, 2039),
        GpuSpec("h100", 81_079 * MIB, (9, 0), 132, 3352),
        GpuSpec("h100-pcie", 81_008 * MIB, (9, 0), 114, 2040),
        GpuSpec("h100-nvl", 95_320 * MIB, (9, 0), 132, 3940),
        GpuSpec("gh200", 96_768 * MIB, (9, 0), 132, 4000),
        GpuSpec("h20", 97_285 * MIB, (9, 0), 78, 4000),
        GpuSpec("h200", 143_156 * MIB, (9, 0), 132, 4814),
        GpuSpec("h200-nvl", 143_155 * MIB, (9, 0), 132, 4814),  # 139.80 GiB; the bandwidth is the H200's
        GpuSpec("b200", 182_631 * MIB, (10, 0), 148, 8000),
        GpuSpec("b300", 274_110 * MIB, (10, 3), 148, 8000),
        GpuSpec("gb200", 188_733 * MIB, (10, 0), 152, 8000),  # 184.31 GiB
        GpuSpec("gb300", 283_136 * MIB, (10, 3), 152, 8000),  # 276.50 GiB
        GpuSpec("gb10", 122_502 * MIB, (12, 1), 48, 273),
        GpuSpec("rtx-3060", 11_906 * MIB, (8, 6), 28, 360),
        GpuSpec("rtx-3080", 9_932 * MIB, (8, 6), 68, 760),
        GpuSpec("rtx-3090", 24_121 * MIB, (8, 6), 82, 936),
        GpuSpec("rtx-4060-ti-16gb", 15_944 * MIB, (8, 9), 34, 288),
        GpuSpec("rtx-4070", 11_866 * MIB, (8, 9), 46, 504),
        GpuSpec("rtx-4080", 16_049 * MIB, (8, 9), 76, 717),
        GpuSpec("rtx-4090", 24_080 * MIB, (8, 9), 128, 1008),
        GpuSpec("rtx-5060-ti-16gb", 15_825 * MIB, (12, 0), 36, 448),
        GpuSpec("rtx-5070", 11_765 * MIB, (12, 0), 48, 672),
        GpuSpec("rtx-5070-ti", 15_808 * MIB, (12, 0), 70, 896),
        GpuSpec("rtx-5080", 15_880 * MIB, (12, 0), 84, 960),
        GpuSpec("rtx-5090", 32_109 * MIB, (12, 0), 170, 1792),
        GpuSpec("rtx-a4000", 15_974 * MIB, (8, 6), 48, 448),  # 15.6 GiB
        GpuSpec("rtx-a5000", 24_112 * MIB, (8, 6), 64, 768),
        GpuSpec("rtx-a6000", 48_676 * MIB, (8, 6), 84, 768),
        GpuSpec("rtx-4000-ada", 20_010 * MIB, (8, 9), 48, 360),
        GpuSpec("rtx-6000-ada", 48_622 * MIB, (8, 9), 142, 960),
        GpuSpec("rtx-pro-4500", 32_133 * MIB, (12, 0), 82, 896),  # 31.38 GiB, logged on the Server Edition
        GpuSpec("rtx-pro-5000", 48_364 * MIB, (12, 0), 110, 1344),  # 47.23 GiB
        GpuSpec("rtx-pro-6000", 97_247 * MIB, (12, 0), 188, 1597),  # the Server Edition, which clouds rent
        GpuSpec("rtx-pro-6000-workstation", 97_247 * MIB, (12, 0), 188, 1792),
    )
}
# These have no memory of their own: the total is the host's.
SHARING_HOST_MEMORY = ("gb10",)
# Each is within 1% of the size of a more widely available card, which advice names instead.
_NOT_SUGGESTED = (
    *("a10", "l40", "h20", "h200-nvl", "rtx-5070", "rtx-a4000", "rtx-a5000"),
    *("rtx-pro-4500", "rtx-pro-5000", "rtx-pro-6000-workstation"),
)
# Words that are in the GPU's name as CUDA reports it, and that the card's name omits.
_IMPLIED_WORDS = {"rtx-pro-6000": {"server"}}
# The words in a GPU's name that do not make it another product than the card that the rest of them name.
_OF_NO_VARIANT = re.compile(r"\b(nvidia|tesla|geforce|generation|blackwell|edition|sxm\d|hbm\de?|\d+gb)\b")


def known_card(gpu_name: str | None, total_bytes: int | None) -> str | None:
    """Which of CARDS a real GPU is, by the name and the memory that CUDA reports."""
    words = _words(gpu_name)
    alike = {
        card.name: own
        for card in CARDS.values()
        if (own := {word for word in card.name.split("-") if not word.endswith("gb")}) <= words
        and abs((total_bytes or 0) / card.total_bytes - 1) < _SAME_SIZE
    }
    return max(alike, key=lambda name: len(alike[name]), default=None)


@cache
def is_really(card: str | None, gpu_name: str | None, total_bytes: int | None) -> bool:
    """Whether a real GPU is that very card: not a Ti, a laptop's or a MIG slice, which `known_card` lets pass."""
    if card not in CARDS:
        return False
    own, name = set(card.split("-")) | _IMPLIED_WORDS.get(card, set()), (gpu_name or "").lower()
    # A trial that never ran knows only the GPU's name, which may give its size.
    sizes = [set(re.findall(r"\d+gb", each)) for each in (card, name)]
    if (all(sizes) and sizes[0] != sizes[1]) or _words(_OF_NO_VARIANT.sub("", name)) - own:
        return False
    return known_card(gpu_name, total_bytes or CARDS[card].total_bytes) == card


def _words(gpu_name: str | None) -> set[str]:
    return set(re.findall(r"[a-z]+\d*[a-z]*|\d+", (gpu_name or "").lower()))


def own_card(name: str, total_bytes: int, like: str) -> str:
    """The value of `card` for a user's own. It holds the whole definition, so a row needs no sweep file to be read."""
    return f"{name}:{total_bytes // MIB}MiB:{like}"


def allocator_cap(memory_limit: int | None, card: str | None, world_size: int | None = None) -> int | None:
    """The lower of the two caps, or None where neither is set."""
    of_card = max(GpuSpec.of(card).cap_bytes - nccl_bytes(world_size), 1) if card else None
    return min((cap for cap in (memory_limit, of_card) if cap is not None), default=None)


def cards_with_room(size: float, world_size: int | None) -> list[str]:
    """Those to suggest for this many bytes of tensors, the smallest first. Older ones would choose other kernels."""
    excluded = (*SHARING_HOST_MEMORY, *_NOT_SUGGESTED)
    cards = [card for card in CARDS.values() if not card.is_before_ampere and card.name not in excluded]
    roomy = [card for card in cards if card.cap_bytes - nccl_bytes(world_size) >= size]
    return [card.name for card in sorted(roomy, key=lambda card: card.total_bytes)]


def nccl_bytes(world_size: int | None) -> int:
    return NCCL_BYTES if (world_size or 1) > 1 else 0
