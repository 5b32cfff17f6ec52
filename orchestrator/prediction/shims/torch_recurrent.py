"""Has torch.nn's recurrent layers and cells take CUDA's path."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..kernels import recurrent
from ..kernels.recurrent_buffers import CELLS
from ..kernels.traced_gpu import TracedGpu
from ..tracing.fake_device import without_fake_device
from .patching import replace, replace_kernel, trace_inside


def install(gpu: TracedGpu, warn: Callable[[str], None]) -> None:
    def with_warning(run: Callable[..., Any], *args: Any) -> Any:
        warn("cuDNN's buffers for recurrent layers are estimated, by a rule fitted to cuDNN 9.19 on an H100")
        return run(*args)

    decompositions, generators = dict(recurrent.DECOMPOSITIONS), recurrent.DropoutState(gpu)
    for cell in CELLS:
        decompositions[f"{cell}.input"] = partial(with_warning, recurrent.padded, cell, generators)
        decompositions[f"{cell}.data"] = partial(with_warning, recurrent.packed, cell, generators)
    for name, kernel in decompositions.items():
        replace_kernel(f"aten::{name}", partial(without_fake_device, kernel), "Meta", "AutogradMeta")
    for name, kernel in recurrent.KERNELS.items():
        trace_inside(f"aten::{name}", partial(without_fake_device, kernel))
    trace_inside("aten::_pack_padded_sequence")  # one of its results stays on the host
    replace("torch.nn:RNNBase.flatten_parameters", _flatten_parameters)


def _flatten_parameters(layer: Any) -> None:
    """On a GPU, a layer moves its weights into one buffer for cuDNN."""
    weights = layer._flat_weights
    is_whole = len(weights) == len(layer._flat_weights_names) and all(isinstance(each, Tensor) for each in weights)
    if not (is_whole and torch.backends.cudnn.enabled):
        return
    dtypes = {weight.dtype for weight in weights}
    if (
        all(each.is_cuda for each in weights)
        and len(dtypes) == 1
        and dtypes <= torch.backends.cudnn.CUDNN_TENSOR_DTYPES
    ):
        for weight, part in zip(weights, recurrent.parts_of_new_buffer(weights), strict=True):
            weight.data = part
