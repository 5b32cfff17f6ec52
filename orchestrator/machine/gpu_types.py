"""Which GPUs a value of `gpu_type` means, whether they go by CUDA's name for them or by a Ray node's label."""

import re

from ..units import GIB

LABEL = "ray.io/accelerator-type"

# Labels that an autoscaler's node types are likely to have, those of `ray.util.accelerators`, each with its GPU's GB.
_USUAL_LABELS = {"T4": 16, "A10G": 24, "L4": 24, "L40S": 48, "A100-40G": 40, "A100-80G": 80, "RTX-PRO-6000": 96}
_USUAL_LABELS |= {"H100": 80, "H200": 141, "B200": 180, "B300": 288}
# After a model's number, these make it another card.
_VARIANTS = {"ti", "super", "laptop", "d"}
_SIZE = re.compile(r"([1-9]\d*(?=gb)|[1-9]\d+)gb?")  # but the 1g of a MIG slice is no size
# CUDA's total as a share of the nominal size. ECC and the driver take up to 9%.
_LEAST_SHARE, _MOST_SHARE = 0.9, 1.01


def is_type(wanted: str, name: str | None, total_bytes: int | None = None) -> bool:
    """`a100` and `a100-80gb` are "NVIDIA A100-SXM4-80GB"; but `a10` is no A100, and `rtx-3090` is no RTX 3090 Ti."""
    if name is None:
        return False
    (words, sizes), (own_words, own_sizes) = _parse(wanted), _parse(name)
    for size in sizes:
        # A MIG slice's name ends with its own size, after the card's.
        if [size] != own_sizes[-1:] and not _LEAST_SHARE <= (total_bytes or 0) / (size * GIB) <= _MOST_SHARE:
            return False
    if not words:
        return bool(sizes)
    is_model = any(character.isdigit() for character in "".join(words))
    starts = [start for start in range(len(own_words)) if own_words[start : start + len(words)] == words]
    return any(not (is_model and _VARIANTS.intersection(own_words[start + len(words) :][:1])) for start in starts)


def likely_labels(wanted: str) -> set[str]:
    """What a node type with such GPUs may be labelled. An autoscaler compares labels exactly, case and all."""
    typed = re.sub(r"[\W_]+", "-", wanted, flags=re.ASCII).strip("-")
    spelled = {"GEFORCE": "GeForce", "TI": "Ti"}
    as_ray = "-".join(spelled.get(word, word) for word in typed.upper().split("-"))
    guesses = {typed, typed.upper(), as_ray, *([f"GeForce-{as_ray}"] if as_ray.startswith("RTX-") else ())}
    return guesses | {label for label, size in _USUAL_LABELS.items() if is_type(wanted, label, size * GIB)}


def _parse(name: str) -> tuple[list[str], list[int]]:
    """Its words, and apart from them its sizes in GB."""
    words = re.findall("[a-z0-9]+", name.lower())
    sizes = [_SIZE.fullmatch(word) for word in words]
    return [word for word, size in zip(words, sizes, strict=True) if not size], [int(s[1]) for s in sizes if s]
