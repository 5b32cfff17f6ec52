"""Published rates of the known cards, for those on which no kernels have been timed."""

from typing import NamedTuple


class Published(NamedTuple):
    half: float
    """Dense TFLOP/s in bfloat16 or float16, adding up in float32."""
    tf32: float
    float32: float
    pcie: int
    """The generation, or one less for a card with half the lanes."""
    nvlink_gb_per_s: int = 0
    """Both directions together."""
    reached: float = 0.8
    """The share of `half` that a large product reaches in a short run."""
    may_be_off: str = "30%"
    """On the four cards whose products have published timings, ours are within 25% of those."""


# Nominal rates are from TechPowerUp's database and stas00/ml-engineering. Where `reached` is given, it is from the
# timings in ai-dynamo/aiconfigurator. Tensor rates of the A10G, H100 NVL and GB10 are estimates.
_A100, _H100 = Published(312, 156, 19.5, 4, 600, 0.89), Published(989, 494.5, 67, 5, 900)
# For cards with a very low power limit, much older kernels, or estimated rates.
_TWOFOLD = "a factor of 2"
_V100, _B200 = Published(125, 15.7, 15.7, 3, 300, may_be_off=_TWOFOLD), Published(2250, 1125, 77, 5, 1800, 0.69)
_H100_NVL = Published(835, 417, 60, 5)
_GB200 = Published(2500, 1250, 80, 5, 1800, _B200.reached)  # `reached` is assumed to equal the B200's
PUBLISHED = {
    "v100-16gb": _V100,
    "v100-32gb": _V100,
    "t4": Published(65, 8.1, 8.1, 3, may_be_off=_TWOFOLD),
    "l4": Published(121, 60, 30.3, 4, may_be_off=_TWOFOLD),
    "a10g": Published(63, 31.5, 31.5, 4, may_be_off=_TWOFOLD),
    "a10": Published(125, 62.5, 31.2, 4, may_be_off=_TWOFOLD),
    "a40": Published(150, 74.8, 37.4, 4),
    "l40s": Published(362, 183, 91.6, 4, reached=0.61),
    "l40": Published(181, 90.5, 90.5, 4),
    "a100-40gb": _A100,
    "a100-80gb": _A100,
    "h100": _H100,
    "h100-pcie": Published(756, 378, 51, 5),
    "h100-nvl": _H100_NVL,
    "gh200": _H100,
    "h20": Published(148, 74, 39.6, 5, 900),  # derived: tf32 as half of `half`, float32 as 78/132 of the H100's
    "h200": _H100,
    "h200-nvl": _H100_NVL,  # derived: it has the H100 NVL's multiprocessor count and float32 rate
    "b200": _B200,
    "b300": _B200,
    "gb200": _GB200,
    "gb300": _GB200,
    "gb10": Published(119, 59, 29.7, 5, may_be_off=_TWOFOLD),
    "rtx-3060": Published(25, 12.7, 12.7, 4),
    "rtx-3080": Published(59.5, 29.8, 29.8, 4),
    "rtx-3090": Published(71, 35.6, 35.6, 4),
    "rtx-4060-ti-16gb": Published(44, 22, 22.1, 3),
    "rtx-4070": Published(58, 29.1, 29.1, 4),
    "rtx-4080": Published(97, 49, 48.7, 4),
    "rtx-4090": Published(165, 83, 82.6, 4),
    "rtx-5060-ti-16gb": Published(47, 24, 23.7, 4),
    "rtx-5070": Published(62, 31, 30.9, 5),  # tensor rates derived from float32, by the RTX 5080's ratios
    "rtx-5070-ti": Published(88, 44, 43.9, 5),
    "rtx-5080": Published(113, 56, 56.3, 5),
    "rtx-5090": Published(210, 105, 105, 5),
    "rtx-a6000": Published(155, 77.4, 38.7, 4),
    "rtx-6000-ada": Published(364, 182, 91.1, 4, reached=0.61),  # the L40S's chip
    # The server card's tensor rates are at 2,430 MHz, its reported maximum. Both are taken to reach 395 TFLOP/s.
    "rtx-pro-6000": Published(468, 234, 120, 5, reached=0.84),
    "rtx-pro-6000-workstation": Published(500, 250, 126, 5, reached=0.79),
    # Tensor rates derived from float32, by the ratios of the 6000 model of the same generation.
    "rtx-a4000": Published(76.7, 38.3, 19.2, 4),
    "rtx-a5000": Published(111, 55.5, 27.8, 4),
    "rtx-4000-ada": Published(107, 53.5, 26.7, 4, may_be_off=_TWOFOLD),
    "rtx-pro-4500": Published(202, 101, 50.5, 5),
    "rtx-pro-5000": Published(268, 134, 66.9, 5),
}
