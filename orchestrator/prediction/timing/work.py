"""What one operator asks of a GPU, whichever GPU that is. The tables are those of measure/kernel_benchmarks.py."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Work that no table covers.
UNRULED, TRANSFER, ON_HOST, COLLECTIVE = "unruled", "transfer", "on_host", "collective"
TENSOR_CORES, TF32_CORES, FLOAT32_CORES = "half", "tf32", "float32"


class Kernel(NamedTuple):
    table: str
    coordinates: tuple[float, ...] = ()
    scale: float = 1.0
    """How many times the work of the kernel that was timed at these coordinates."""
    bytes: float = 0.0
    flops: float = 0.0
    cores: str | None = None


class Work(NamedTuple):
    kernels: tuple[Kernel, ...] = ()
    launches: float = 1.0
    """The host's share, in ordinary operators."""


NOTHING = Work((), 0.0)
_ALLOCATION = Work((), 0.3)
# What the host does for an operator besides launching it: autograd's own work, and with hooks on saved tensors, such as
# checkpointing's, their Python too. Both are from training steps that were bound by the host.
AUTOGRAD, AUTOGRAD_WITH_HOOKS = Work((), 0.3), Work((), 1.8)
# Operators that make temporaries and launch several kernels.
_LAUNCHES = {"sort": 6, "topk": 3, "histc": 3, "cumsum": 2, "index": 2, "index_put_": 3, "_index_put_impl_": 3}

_Rule = Callable[..., Work | Kernel]  # takes the outputs, and then the operator's own arguments
_RULES: dict[str, _Rule] = {}


def rule(names: str) -> Callable[[_Rule], _Rule]:
    def register(function: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def work_of(op: Any, name: str, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], made: list[Tensor]) -> Work:
    """`inputs` are all the tensors among the arguments, and `made` are the new ones among the results."""
    if "empty" in name:
        return _ALLOCATION
    outputs = made or inputs[:1]
    if not any(each.numel() for each in outputs):
        return _ALLOCATION
    if found := _RULES.get(name):
        try:
            work = found(outputs, *args, **kwargs)
        except (TypeError, AttributeError, IndexError):  # an overload that the rule was not written for
            work = Kernel(UNRULED, bytes=touched(*inputs, *outputs))
    elif name.startswith(("_foreach_", "_amp_foreach_")):
        work = _foreach(inputs, made, args[0])
    elif torch.Tag.pointwise in op.tags or name in _POINTWISE:
        work = elementwise(outputs[0], inputs)
    else:
        work = Kernel(UNRULED, bytes=touched(*inputs, *outputs))
    return work if isinstance(work, Work) else Work((work,), _LAUNCHES.get(name, 1))


def on_host(name: str, inputs: list[Tensor], made: list[Tensor]) -> Work:
    """For an operator on weights that the host holds, such as an offloaded optimizer's."""
    return _ALLOCATION if "empty" in name else Work((Kernel(ON_HOST, bytes=touched(*inputs, *(made or inputs[:1]))),))


def transfer(tensor: Tensor) -> Work:
    return Work((Kernel(TRANSFER, bytes=touched(tensor)),)) if tensor.numel() else _ALLOCATION


def touched(*tensors: Tensor | None) -> int:
    """Bytes of memory, so a broadcast dimension counts once."""
    return sum(
        each.itemsize * math.prod(size for size, step in zip(each.shape, each.stride(), strict=True) if step)
        for each in tensors
        if each is not None
    )


def width(tensor: Tensor) -> int:
    """The tables are for elements of 2 and of 4 bytes."""
    return 2 if tensor.itemsize <= 2 else 4


def streamed(size: float) -> Kernel:
    """A kernel that runs at the memory's speed. The one that was timed moves 6 bytes for each element."""
    return Kernel("stream2", (size / 6,), bytes=size)


def by_count(table: str, tensor: Tensor, size: float, scale: float = 1.0) -> Kernel:
    return Kernel(f"{table}{width(tensor)}", (tensor.numel(),), scale, size)


# Elementwise in their cost, although PyTorch does not tag them so.
_UNTAGGED = """native_dropout native_dropout_backward bernoulli bernoulli_ masked_fill_ tril triu tril_ triu_ gelu_
    floor_divide __and__ __or__ __iand__ __ior__ mse_loss mse_loss_backward hardtanh_backward leaky_relu_backward
    softplus_backward elu_backward hardswish hardswish_ hardswish_backward flip roll repeat"""
_POINTWISE = set(_UNTAGGED.split())


def elementwise(out: Tensor, inputs: Sequence[Tensor]) -> Kernel:
    """PyTorch has a fast kernel for operands of one layout and one dtype, and a slow one for the rest."""
    inputs = [each for each in inputs if each.is_meta]  # a number may come as a tensor on the host
    size = touched(out, *inputs)
    order = sorted(range(out.dim()), key=out.stride().__getitem__, reverse=True)
    if not all(each.shape == out.shape and each.permute(order).is_contiguous() for each in (out, *inputs)):
        return by_count("broadcast", max((out, *inputs), key=lambda each: (each is out, width(each))), size)
    dtypes = {each.dtype for each in (out, *inputs)} - {torch.bool}
    # Only from float32 down to two bytes is there a fast conversion. The slow one takes as long for any other dtypes.
    if len(dtypes) > 1 and not (out.itemsize == 2 and dtypes == {out.dtype, torch.float32}):
        return Kernel("cast4", (out.numel(),), bytes=size)
    return streamed(size)


@rule("copy_")
def _copy(outputs: list[Tensor], target: Tensor, source: Tensor, *_: Any, **__: Any) -> Kernel:
    return elementwise(target, [source])


@rule("_to_copy clone")
def _converted(outputs: list[Tensor], source: Tensor, **_: Any) -> Kernel:
    return elementwise(outputs[0], [source])


FILLS = """zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full fill_ zero_ arange scalar_tensor
    eye linspace rand randn randint rand_like randn_like randint_like normal_ uniform_ random_ exponential_"""


@rule(FILLS)
def _fill(outputs: list[Tensor], *_: Any, **__: Any) -> Kernel:
    return streamed(touched(*outputs))


@rule("slice_backward select_backward constant_pad_nd")
def _fill_and_copy(outputs: list[Tensor], source: Tensor, *_: Any, **__: Any) -> Work:
    size, count = 2 * touched(source), source.numel()
    is_whole = count == outputs[0].numel() and source.is_contiguous()
    return Work((streamed(touched(*outputs)), streamed(size) if is_whole else by_count("strided", source, size)), 2)


@rule("cat stack")
def _cat(outputs: list[Tensor], parts: list[Tensor], *_: Any, **__: Any) -> Kernel:
    out, size = outputs[0], 2 * touched(*outputs)
    parts = [each for each in parts if each.numel()]
    if len(parts) == 1 or any(each.dtype != out.dtype for each in parts):
        return elementwise(out, parts[:1] if len(parts) == 1 else parts)
    return streamed(size) if all(each.is_contiguous() for each in parts) else by_count("cat", out, size)


@rule("sum mean amax amin max min argmax argmin any all prod linalg_vector_norm var var_mean std logsumexp cumsum")
def _reduce(outputs: list[Tensor], x: Tensor, *_: Any, **__: Any) -> Kernel:
    keeps_rows = x.dim() > 1 and outputs[0].dim() and outputs[0].shape[-1] == x.shape[-1] > 1
    return by_count("reduce_columns" if keeps_rows else "reduce", x, touched(x, *outputs))


@rule("embedding index index_select gather")
def _gather(outputs: list[Tensor], *_: Any, **__: Any) -> Kernel:
    return by_count("gather", outputs[0], 2 * touched(*outputs))


@rule(
    "index_put index_put_ _index_put_impl_ index_add index_add_ index_copy_ scatter scatter_ scatter_add scatter_add_"
)
def _scatter(outputs: list[Tensor], target: Tensor, *args: Any, **_: Any) -> Kernel:
    source = [target[:0], *(each for each in args if isinstance(each, Tensor))][-1]
    return by_count("broadcast", source, 3 * touched(source))


@rule("embedding_dense_backward")
def _embedding_backward(outputs: list[Tensor], gradient: Tensor, *_: Any) -> Work:
    return Work((streamed(touched(*outputs)), by_count("broadcast", gradient, touched(gradient), 3)), 8)


@rule("nll_loss_forward")
def _picked(outputs: list[Tensor], x: Tensor, target: Tensor, *_: Any) -> Kernel:
    return by_count("reduce", target, touched(target))


rule("nll_loss_backward")(_fill)


def _by_rows(table: str, x: Tensor, dim: int, size: int) -> Kernel:
    return Kernel(f"{table}{width(x)}", (x.numel(), x.shape[dim] if x.dim() else 1), bytes=size)


@rule("_softmax _log_softmax _safe_softmax")
def _softmax(outputs: list[Tensor], x: Tensor, dim: int, *_: Any, **__: Any) -> Kernel:
    return _by_rows("softmax", outputs[0], dim, touched(x, *outputs))


@rule("_softmax_backward_data _log_softmax_backward_data")
def _softmax_backward(outputs: list[Tensor], gradient: Tensor, y: Tensor, dim: int, *_: Any) -> Kernel:
    return _by_rows("softmax_backward", y, dim, touched(gradient, y, *outputs))


def _normalising(table: str, passes: float) -> _Rule:
    return lambda outputs, x, *_, **__: by_count(table, x, 2 * passes * touched(x), passes)


# A backward kernel goes over the data once for the input's gradient, and once for the weight's.
rule("native_layer_norm _fused_rms_norm native_group_norm")(_normalising("norm", 1))
rule("native_layer_norm_backward _fused_rms_norm_backward native_group_norm_backward")(_normalising("norm", 2))
rule("native_batch_norm cudnn_batch_norm _native_batch_norm_legit")(_normalising("batch_norm", 1))
rule("native_batch_norm_backward cudnn_batch_norm_backward")(_normalising("batch_norm", 1.5))

_TENSORS_OF_A_LAUNCH = 25  # about how many cost the host as much as one operator


def _foreach(inputs: list[Tensor], made: list[Tensor], first: list[Tensor]) -> Work:
    """The kernel that was timed moves three elements for each that it counts."""
    size, element = touched(*inputs, *(made or first)), width(first[0])
    kernel = Kernel(f"foreach{element}", (size / 3 / element,), bytes=size)
    return Work((kernel,), 1 + len(inputs) / _TENSORS_OF_A_LAUNCH + len(made) * _ALLOCATION.launches)


@rule("_fused_adam_ _fused_adamw_")
def _fused_adam(outputs: list[Tensor], parameters: list[Tensor], *_: Any, **__: Any) -> Work:
    count = sum(each.numel() for each in parameters)
    kernel = Kernel(f"fused_adam{width(parameters[0])}", (count,), bytes=7 * touched(*parameters))
    return Work((kernel,), 1 + 5 * len(parameters) / _TENSORS_OF_A_LAUNCH)
