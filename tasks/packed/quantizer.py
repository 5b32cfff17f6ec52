"""Puts the packed layers into a model as transformers builds it."""

from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .formats import FORMATS, Settings, UnknownScheme
from .layers import PackedExperts, PackedLinear
from .reach import Reach


class PackedQuantizer(HfQuantizer):
    is_trainable = True  # with adapters

    def __init__(self, settings: Settings) -> None:
        self._settings, method = settings, settings["quant_method"]
        if method not in FORMATS:
            raise UnknownScheme(method)
        self._sizes = FORMATS[method]
        config = QuantizationConfigMixin(method)
        vars(config).update(settings)
        super().__init__(config, pre_quantized=True)
        self.warning = (
            f"the {method} weights have their true packed size, but not the scheme's kernels: one matrix at a time is "
            "assumed to be unpacked, and times are null. "
            "Where those kernels are missing, transformers may unpack them all"
        )

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        reach = Reach(model, self._settings)
        for path, module in list(model.named_modules()):
            if _is_linear(module) and (settings := reach.settings_for(path, is_expert=False)):
                matrix = module.weight.T if isinstance(module, Conv1D) else module.weight
                model.set_submodule(path, self._packed(settings, matrix, module.bias))
            # A checkpoint names each expert's layers apart, and so do its config's patterns.
            elif _holds_experts(module) and (settings := reach.settings_for(f"{path}.0.down_proj", is_expert=True)):
                model.set_submodule(path, self._packed_experts(settings, module))

    def _packed(self, settings: Settings, matrix: Tensor, bias: Tensor | None) -> PackedLinear:
        rows, columns = matrix.shape[-2:]
        return PackedLinear(rows, columns, self._sizes(settings, rows, columns), bias, matrix.shape[:-2].numel())

    def _packed_experts(self, settings: Settings, experts: Any) -> PackedExperts:
        if not hasattr(experts, "is_transposed") or getattr(experts, "has_post_expert_norm", False):
            raise UnknownScheme(f"{self._settings['quant_method']} in {type(experts).__name__}")
        layers = []
        for name in ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj"):
            matrices, bias = getattr(experts, name), getattr(experts, f"{name}_bias", None)
            layers.append(self._packed(settings, matrices.mT if experts.is_transposed else matrices, bias))
        return PackedExperts(experts, *layers)


def _is_linear(module: nn.Module) -> bool:
    """Some routers are subclasses of Linear too, and return more than a product."""
    return isinstance(module, Conv1D) or (isinstance(module, nn.Linear) and type(module).__name__.endswith("Linear"))


def _holds_experts(module: nn.Module) -> bool:
    """They are stacked in tensors of three dimensions. A convolution's weights have three too."""
    is_stacked = any(weights.dim() == 3 for weights in module.parameters(recurse=False))
    return is_stacked and (hasattr(module, "is_transposed") or "Experts" in type(module).__name__)
