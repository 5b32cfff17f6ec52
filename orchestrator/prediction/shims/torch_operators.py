"""Makes PyTorch's dispatcher treat meta tensors as it treats CUDA's: the same decompositions, and autocast."""

from functools import cache, partial
from typing import Any

import torch
from torch._C import DispatchKey

from ..kernels import composites, derivatives, fused_layers
from ..kernels.autocast import Autocast
from ..kernels.traced_gpu import TracedGpu
from ..tracing.fake_device import without_fake_device
from .patching import has_kernel, replace, replace_kernel, require, skip_python_dispatch, trace_inside


@cache
def prepare() -> Autocast:
    """Register the hundreds of kernels that only a trace ever reaches."""
    _decompose_in_inference_mode()
    autocast = Autocast()

    def kernel(name: str, /, *args: Any, **kwargs: Any) -> Any:
        return autocast.run(require(name), args, kwargs)

    # The installed PyTorch says which operators take part. kernels/autocast.py says only how each one casts.
    # rms_norm takes part in some releases, which need not be the installed one.
    for name in {*torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"), "aten::rms_norm"}:
        replace_kernel(name, partial(kernel, name), "AutocastCUDA")
    return autocast


def install(gpu: TracedGpu) -> None:
    _turn_on(prepare())
    # These have one kernel for every device, which only calls other operators.
    trace_inside("aten::_safe_softmax")
    trace_inside("aten::repeat")
    for name, kernel in fused_layers.KERNELS.items():
        trace_inside(f"aten::{name}", partial(without_fake_device, kernel))
    for name, kernel in composites.decompositions(gpu).items():
        replace_kernel(f"aten::{name}", partial(without_fake_device, kernel), "Meta", "AutogradMeta")
    for name, kernel in composites.META_KERNELS.items():
        replace_kernel(f"aten::{name}", kernel, "Meta")
    for name, kernel in derivatives.get_autograd_kernels().items():
        replace_kernel(f"aten::{name}", partial(without_fake_device, kernel, require(f"aten::{name}")), "AutogradMeta")


def _decompose_in_inference_mode() -> None:
    """Composite operators are decomposed at the autograd key. With that off, they would reach the tracer whole."""
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd"):
        # A build without CUDA does not list the CUDA kernel of _fused_rms_norm.
        has_own_kernel = (
            has_kernel(name, "CPU") or has_kernel(name, "CompositeExplicitAutograd") or name == "aten::_fused_rms_norm"
        )
        if name.startswith("aten::") and not has_own_kernel:
            skip_python_dispatch(name)


def _turn_on(autocast: Autocast) -> None:
    # A CUDA tensor carries this key and a meta tensor does not, so the thread includes it for all. Outside
    # `torch.autocast` the thread also excludes it, and exclusion wins.
    torch._C._dispatch_tls_set_dispatch_key_included(DispatchKey.AutocastCUDA, True)
    replace("torch:clear_autocast_cache", autocast.clear_cache)
