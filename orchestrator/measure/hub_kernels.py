"""Fills the column `hub_kernels` with the layers that transformers replaced with kernels from the Hugging Face Hub.

`from_pretrained` tries to by default, and keeps the original layer without an error if a kernel cannot be loaded.
So `model.use_kernels` is true either way, and the model's modules have to be inspected.
"""

import functools
import importlib
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from ..protocol.columns import Columns
from ..protocol.messages import Send


def record_replaced_layers(send: Send) -> None:
    """Sends the column now, and again whenever another kind of layer is replaced."""
    layer_names: set[str] = set()

    def patch_model_class(modeling_utils: ModuleType) -> None:
        original = modeling_utils.PreTrainedModel.set_use_kernels

        # Called by `from_pretrained`, and by `train` and `eval`, since a kernel may support only one mode.
        @functools.wraps(original)
        def set_use_kernels(model: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(model, *args, **kwargs)
            if model.use_kernels and (new_names := _get_replaced_layer_names(model) - layer_names):
                layer_names.update(new_names)
                send(Columns(hub_kernels="+".join(sorted(layer_names))))
            return result

        modeling_utils.PreTrainedModel.set_use_kernels = set_use_kernels

    send(Columns(hub_kernels="none"))
    register_post_import_hook(patch_model_class, "transformers.modeling_utils")


def _get_replaced_layer_names(model: Any) -> set[str]:
    kernels = importlib.import_module("kernels")
    if not hasattr(kernels, "get_kernelized_layers"):  # an older transformers requires an older `kernels`
        return {"unknown"}
    replaced = kernels.get_kernelized_layers(model)
    return {entry.module.kernel_layer_name for entry in (*replaced.layers.values(), *replaced.funcs.values())}
