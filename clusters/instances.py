"""The clouds' machine types that come with NVIDIA GPUs, and what each holds."""

from typing import NamedTuple

from orchestrator.errors import InputError


class Instance(NamedTuple):
    name: str
    gpus: int | None  # None leaves the count to Ray, which can ask AWS
    accelerator: str | None  # its GPUs' name, as in `ray.util.accelerators`


def _family(prefix: str, accelerator: str, gpus_by_size: dict[str, int]) -> list[Instance]:
    return [Instance(prefix + size, gpus, accelerator) for size, gpus in gpus_by_size.items()]


_ONE_GPU = dict.fromkeys(("2xlarge", "xlarge", "4xlarge", "8xlarge", "16xlarge"), 1)
_G_SIZES = _ONE_GPU | {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8}
_BY_COUNT = {f"{gpus}g": gpus for gpus in (1, 2, 4, 8)}
# With no --instance, the first L4 machine that has the wanted number of GPUs is taken.
KNOWN = {
    "aws": [
        *_family("g6.", "L4", _G_SIZES),
        *_family("gr6.", "L4", {"4xlarge": 1, "8xlarge": 1}),
        *_family("g4dn.", "T4", _ONE_GPU | {"12xlarge": 4, "metal": 8}),
        *_family("g5.", "A10G", _G_SIZES),
        *_family("g6e.", "L40S", _G_SIZES),
        *_family("g7e.", "RTX-PRO-6000", {"2xlarge": 1, "4xlarge": 1, "8xlarge": 1}),
        *_family("g7e.", "RTX-PRO-6000", {"12xlarge": 2, "24xlarge": 4, "48xlarge": 8}),
        *_family("p5.", "H100", {"4xlarge": 1, "48xlarge": 8}),
        Instance("p4d.24xlarge", 8, "A100-40G"),
        Instance("p4de.24xlarge", 8, "A100-80G"),
        Instance("p5e.48xlarge", 8, "H200"),
        Instance("p5en.48xlarge", 8, "H200"),
        Instance("p6-b200.48xlarge", 8, "B200"),
        Instance("p6-b300.48xlarge", 8, "B300"),
    ],
    "gcp": [
        *_family("g2-standard-", "L4", {"8": 1, "4": 1, "12": 1, "16": 1, "32": 1, "24": 2, "48": 4, "96": 8}),
        *_family("g4-standard-", "RTX-PRO-6000", {"48": 1, "96": 2, "192": 4, "384": 8}),
        *_family("a2-highgpu-", "A100-40G", _BY_COUNT),
        *_family("a2-ultragpu-", "A100-80G", _BY_COUNT),
        *_family("a3-highgpu-", "H100", _BY_COUNT),
        Instance("a2-megagpu-16g", 16, "A100-40G"),
        Instance("a3-megagpu-8g", 8, "H100"),
        Instance("a3-edgegpu-8g", 8, "H100"),
        Instance("a3-ultragpu-8g", 8, "H200"),
        Instance("a4-highgpu-8g", 8, "B200"),
    ],
}


def choose(cloud: str, name: str | None, gpus: int | None) -> Instance:
    """The machine type that --instance and --gpus describe together. Either may be left out."""
    if name is None:
        with_l4 = [instance for instance in KNOWN[cloud] if instance.accelerator == "L4"]
        if fitting := [instance for instance in with_l4 if instance.gpus == (gpus or 1)]:
            return fitting[0]
        counts = ", ".join(sorted({str(instance.gpus) for instance in with_l4}))
        raise InputError(f"--gpus {gpus}: {cloud} has L4 machines with {counts}; choose one, or give --instance")
    known = next((instance for instance in KNOWN[cloud] if instance.name == name), None)
    if known is None:
        return Instance(name, gpus or (None if cloud == "aws" else 1), None)
    if gpus and gpus != known.gpus:
        raise InputError(f"--gpus {gpus}: {name} has {known.gpus}; leave out --gpus, or choose another --instance")
    return known
