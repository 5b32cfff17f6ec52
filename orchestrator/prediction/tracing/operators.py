"""An operator's traits, and the effect of calling it. The tracer caches both."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...protocol.cards import GpuSpec
from ..errors import Untraceable
from ..kernels import without_rule
from ..kernels.allocations import OUTPUT, Action, KernelAllocations
from ..kernels.rules import RULES
from ..kernels.traced_gpu import TracedGpu
from ..timing.timeline import Timeline
from ..timing.work import on_host, work_of
from .storage import StorageRecord, record_of

_META = torch.device("meta")
_SCALARS = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_RANDOM_INTEGERS = {"randint", "randint_like", "randperm", "random_"}
# These return views, although their schemas do not say so.
_ALIASES = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh", "_reshape_alias"}
_OVERWRITES = {"fill_", "zero_", "copy_", "random_"}
_FILLED_LIKE = {"zeros_like", "ones_like", "full_like", "randint_like", "new_zeros", "new_ones", "new_full"}
# Under a dispatch mode, PyTorch calls these in some places where a real run calls their in-place versions.
_IN_PLACE_TWINS = {"add", "scatter", "scatter_add", "index_add", "index_put", "masked_scatter"}
_NO_MEMORY = (
    "profiler::",
    "prim::",
    "aten::_assert",
    "aten::record_stream",
    "aten::is_pinned",
    "aten::_has_compatible_shallow_copy_type",
)


class Operator:
    def __init__(self, op: Any) -> None:
        schema, tags = op._schema, set(op.tags)
        self.op, self.name = op, schema.name.partition("::")[2]
        self.custom = not schema.name.startswith(("aten::", "prims::"))
        self.allocates_nothing = op.is_view or self.name in _ALIASES or schema.name.startswith(_NO_MEMORY)
        self.reshapes = torch.Tag.inplace_view in tags or self.name in ("resize_", "resize_as_", "set_")
        """It changes the shape or the storage of its first argument."""
        self.needs_values = bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
        self.written = [
            (index, argument.name)
            for index, argument in enumerate(schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        """The position and the name of each argument that it writes to."""
        self.returns_nothing = not schema.returns
        self.has_in_place_twin = self.name in _IN_PLACE_TWINS and not self.written
        self.ignores_first = self.name in _FILLED_LIKE
        """Its result does not depend on the values of its first argument."""
        self.is_elementwise = torch.Tag.pointwise in tags or self.name == "_to_copy"
        self.overwrites = self.name in _OVERWRITES
        """What it writes does not depend on what was there."""
        # Random integers are token ids, for which any draw will do. Random floats stand for weights and data.
        self.random = torch.Tag.nondeterministic_seeded in tags
        self.knowable = not ((self.random and self.name not in _RANDOM_INTEGERS) or "empty" in self.name)
        """Its results' values can be known, if its inputs' are."""


class Output(NamedTuple):
    """A result that is a new tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def make(self) -> Tensor:
        shape, strides, dtype = self
        return torch.empty_strided(shape, strides, dtype=dtype, device=_META)


class KernelCall(NamedTuple):
    """A call of an operator that has a rule, with an Output in the place of each tensor. It keeps no tensor alive."""

    name: str
    args: Any
    kwargs: Any  # pairs of a name and a value
    results: Any

    def allocations(self, gpu: GpuSpec) -> KernelAllocations:
        allocs = KernelAllocations(gpu, [each.make() if type(each) is Output else None for each in self.results])
        RULES[self.name](allocs, *_made(self.args), **dict(_made(self.kwargs)))
        return allocs


def _described(thing: Any) -> Any:
    if isinstance(thing, Tensor):
        return Output(tuple(thing.shape), thing.stride(), thing.dtype)
    return [_described(item) for item in thing] if isinstance(thing, list | tuple) else thing


def _made(thing: Any) -> Any:
    if type(thing) is Output:
        return thing.make()
    return [_made(item) for item in thing] if isinstance(thing, list | tuple) else thing


class OpEffect(NamedTuple):
    """What an operator returns and allocates, for arguments of certain shapes."""

    results: list[Any]  # each an Output, an Argument or a plain value
    container: type | None  # tuple or list; None for a single result
    actions: list[Action]
    warning: str | None
    only_output: Output | None  # set in the usual case: the call returns one new tensor, and allocates nothing else
    kernel: KernelCall | None
    is_truth_or_scalar: bool  # the call returns one new tensor, which is boolean or has a single element
    work: int  # its number in the timeline


class Argument(int):
    """A result that is one of the call's own tensors, by its position among them."""


def signature(things: Any, key: list[Any], tensors: list[Tensor], records: list[StorageRecord | None]) -> None:
    """Add to a cache key all that the effect of these arguments can depend on, and collect their tensors."""
    for thing in things:
        kind = type(thing)
        if kind in _SCALARS:
            key += (kind, thing)
        elif kind is Tensor or isinstance(thing, Tensor):
            record = record_of(thing)
            tensors.append(thing)
            records.append(record)
            key += (thing.shape, thing.stride(), thing.dtype, record.place if record else thing.is_meta)
        elif isinstance(thing, (list, tuple)):
            key += (list, len(thing))
            signature(thing, key, tensors, records)
        else:
            key += (kind, thing)


def analyse_call(
    operator: Operator,
    args: Any,
    kwargs: dict[str, Any],
    tensors: list[Tensor],
    gpu: TracedGpu | None,
    timeline: Timeline,
) -> OpEffect:
    """Run the meta kernel, and the rule for CUDA's unless the call is on the host (`gpu` is None)."""
    rule = RULES.get(operator.name) if gpu else None
    try:
        # The fused optimizers and their like have no meta kernels, and nothing to compute.
        made: Any = None if operator.returns_nothing else operator.op(*args, **kwargs)
    except NotImplementedError:
        raise Untraceable(f"{operator.op} has no kernel that works from shapes alone") from None
    container = next((kind for kind in (tuple, list) if isinstance(made, kind)), None)
    results = [_describe(each, tensors) for each in (made if container else [made])]
    outputs = [each.make() if isinstance(each, Output) else None for each in results]

    def allocations(spec: GpuSpec) -> tuple[list[Action], str | None]:
        allocs = KernelAllocations(spec, outputs)
        if rule:
            rule(allocs, *args, **kwargs)
        elif gpu:
            allocs.warning = without_rule.warning_for(operator.op, operator.name, tensors, outputs)
        return allocs.finish(), allocs.warning

    actions, warning = gpu.ask(allocations) if gpu and rule else allocations(GpuSpec.of(None))
    is_usual = not container and len(actions) == 1 and actions[0].kind == OUTPUT
    kernel = KernelCall(operator.name, _described(args), _described([*kwargs.items()]), results) if rule else None
    is_truth_or_scalar = (
        not container and (out := outputs[0]) is not None and (out.dtype == torch.bool or out.numel() == 1)
    )
    new = [each for each in outputs if each is not None]
    work = (
        work_of(operator.op, operator.name, args, kwargs, tensors, new) if gpu else on_host(operator.name, tensors, new)
    )
    only_output = results[0] if is_usual else None
    return OpEffect(
        results, container, actions, warning, only_output, kernel, is_truth_or_scalar, timeline.number(work)
    )


def _describe(result: Any, tensors: list[Tensor]) -> Any:
    if not isinstance(result, Tensor):
        return result
    for index, tensor in enumerate(tensors):
        if tensor is result:
            return Argument(index)
    if result.layout != torch.strided:
        raise Untraceable("the size of a sparse tensor depends on its values")
    # A meta kernel may return a slice or a broadcast of something else, where CUDA's returns a tensor of its own.
    return _dense(Output(tuple(result.shape), result.stride(), result.dtype))


@cache
def _dense(output: Output) -> Output:
    return output._replace(strides=torch.empty_like(output.make()).stride())
