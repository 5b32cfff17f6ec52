"""Puts a model's linear layers into bitsandbytes' schemes or FigQuant, from a checkpoint or with random weights."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .lora import attention_projections
from .studies.figquant_lora.figquant import FigLinear, Mode


class Scheme(NamedTuple):
    name: str
    figquant_mode: Mode = "lowram"
    figquant_scope: str = "all-linear"


NONE = Scheme("none")
_LEAST_PACKED = 0.5


def bitsandbytes_config(name: str, dtype: torch.dtype) -> Any:
    from transformers import BitsAndBytesConfig

    if name in ("none", "figquant"):
        return None
    if name == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=name,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_use_double_quant=name == "nf4",
    )


def quantizer_for(settings: Any) -> Any:
    from transformers.quantizers import AutoHfQuantizer

    return AutoHfQuantizer.from_config(settings, pre_quantized=False)


def scheme_of(model: torch.nn.Module) -> str:
    """The scheme that a built model's weights are really in."""
    if any(isinstance(module, FigLinear) for module in model.modules()):
        return "figquant"
    for parameter in model.parameters():
        if state := getattr(parameter, "quant_state", None):
            return str(state.quant_type)
        if type(parameter).__name__ == "Params4bit":  # not yet packed
            return str(vars(parameter)["quant_type"])
        if type(parameter).__name__ == "Int8Params":
            return "int8"
    method = getattr(model, "quantization_method", None)
    return getattr(method, "value", method) or "none"


def too_little_packed(model: Any, scheme: str) -> str | None:
    """A warning if the scheme reached under half of the parameters. It takes only linear layers, and so no experts."""
    packed = 0
    rest: Counter[str] = Counter()
    for module in model.modules():
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if hasattr(module, "in_features") and any(map(_is_packed, own)):
            packed += module.in_features * module.out_features
        else:  # experts, under a scheme's own library: each element holds at least one weight
            packed += sum(each.numel() for each in module.parameters(recurse=False) if _is_packed(each))
    for path, parameter in model.named_parameters():
        if not _is_packed(parameter):  # by the name of the module, whichever layer it is in
            module_name = next((name for name in reversed(path.split(".")[:-1]) if not name.isdigit()), path)
            rest[module_name] += parameter.numel()
    if (share := packed / (packed + rest.total())) >= _LEAST_PACKED:
        return None
    return (
        f"{scheme} reached only {share:.1%} of the parameters; the largest part left is '{rest.most_common(1)[0][0]}'"
    )


def _is_packed(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() or tensor.itemsize == 1 or hasattr(tensor, "quant_state")


def disable_cpu_repacking(model: torch.nn.Module) -> None:
    """Keeps 4-bit weights in the layout that a GPU uses, so that figures are the same on every CPU.

    On a CPU with AVX-512 bfloat16, bitsandbytes' `Linear4bit.forward` otherwise converts them during the first
    inference. That changes their size, and fails for a layer whose outputs are not a multiple of 32.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def random_model(build: Callable[[], Any], quantizer: Any, device: torch.device) -> Any:
    """What `from_pretrained` would give, with random values. At most one layer is ever unquantised."""
    import bitsandbytes as bnb
    from transformers.modeling_utils import caching_allocator_warmup

    with torch.device("meta"):
        model = build()
    quantizer.preprocess_model(model, device_map={"": device})
    # Reserve one large block first, as `from_pretrained` does. With a segment each, int8 weights take 5% more.
    caching_allocator_warmup(model, dict.fromkeys(model.state_dict(), device), quantizer)

    def fill(layer: Any) -> None:
        values = _random_matrix(model, layer.out_features, layer.in_features, device)
        layer.weight = type(layer.weight)(values, requires_grad=False, **vars(layer.weight))._quantize(device)
        if layer.bias is not None:
            layer.bias = torch.nn.Parameter(values.new_zeros(layer.out_features), False)
        layer._is_hf_initialized = layer.weight._is_hf_initialized = True

    _materialize(model, device, lambda module: isinstance(module, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt), fill)
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)
    return model


def random_figquant(build: Callable[[], Any], scheme: Scheme, device: torch.device) -> Any:
    """A model with random values in FigQuant. At most one of its layers is ever unquantised."""
    with torch.device("meta"):
        model = build()
    layers = _figquant_layers(model, scheme.figquant_scope)
    _materialize(model, device, set(layers.values()).__contains__, lambda _: None)
    for path, layer in layers.items():
        rows, columns = _matrix_of(layer).shape
        matrix = _random_matrix(model, rows, columns, device)
        bias = None if layer.bias is None else matrix.new_zeros(rows)
        model.set_submodule(path, FigLinear(matrix, bias, scheme.figquant_mode))
    return model


def to_figquant(model: Any, scheme: Scheme, device: torch.device) -> Any:
    """Moves a model from the host to `device`, where at most one of the layers is ever unquantised."""
    for path in list(_figquant_layers(model, scheme.figquant_scope)):
        layer = model.get_submodule(path)
        model.set_submodule(path, FigLinear(_matrix_of(layer).to(device), layer.bias, scheme.figquant_mode))
    return model.to(device)


def _figquant_layers(model: Any, scope: str) -> dict[str, Any]:
    from transformers.pytorch_utils import Conv1D
    from transformers.quantizers.base import HfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    kept = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
    layers = {
        path: module
        for path, module in model.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D) and should_convert_module(path, kept)
    }
    if scope == "all-linear":
        return layers
    if not (names := attention_projections(model)):
        raise ValueError("figquant_scope: this architecture's attention projections are not known; use all-linear")
    return {path: layer for path, layer in layers.items() if path.endswith(tuple(f".{name}" for name in names))}


def _matrix_of(layer: Any) -> torch.Tensor:
    """Outputs by inputs. GPT-2's Conv1D stores the transpose."""
    return layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T


def _random_matrix(model: Any, rows: int, columns: int, device: torch.device) -> torch.Tensor:
    deviation = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    return torch.empty(rows, columns, dtype=model.config.dtype, device=device).normal_(std=deviation)


def _materialize(
    model: Any, device: torch.device, quantized: Callable[[Any], bool], fill: Callable[[Any], None]
) -> None:
    """Gives a model on the meta device its initial values on `device`. The quantised layers are left to `fill`."""
    from transformers.core_model_loading import dot_natural_key

    made: dict[torch.Tensor, torch.nn.Parameter] = {}  # so that tied weights stay one tensor
    # The order in which a checkpoint is loaded, so that the allocator ends up with the same layout.
    for _, module in sorted(model.named_modules(), key=lambda named: dot_natural_key(named[0])):
        if quantized(module):
            fill(module)
            continue
        for name, old in list(module.named_parameters(recurse=False)):
            if old not in made:
                made[old] = torch.nn.Parameter(torch.zeros_like(old, device=device), old.requires_grad)
                vars(made[old])["_is_hf_initialized"] = not old.is_floating_point()  # packed ones take no draws
            setattr(module, name, made[old])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(buffer, device=device))
    with device:
        model.initialize_weights()
