"""Shows the traced tensors to Python as tensors on cuda:0, so that every library takes the path it takes on a GPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional, init
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from ..errors import Untraceable
from . import host_random, unknown_shapes
from .call_memo import CallMemo
from .made_up import holds_made_up
from .made_up_numbers import mark
from .storage import GPU, HOST, META, record_of
from .tracer import ENGINE, Tracer
from .value_tracking import known, worth_tracking

CUDA = torch.device("cuda", 0)
_DEVICES = {GPU: CUDA, HOST: torch.device("cpu"), META: torch.device("meta")}

# The functions that models call most, among those that make a new tensor and depend on nothing but their arguments.
_METHODS = """__pow__ __rsub__ __rtruediv__ add bmm clone cumsum div exp float masked_fill matmul mean mul neg pow rsqrt
    sigmoid softmax sub sum tanh tril"""
_PURE = {
    *(getattr(owner, name) for name in _METHODS.split() for owner in (Tensor, torch) if hasattr(owner, name)),
    *(torch.addmm, torch.cat, torch.stack, Tensor.__matmul__),
    *(functional.gelu, functional.layer_norm, functional.linear, functional.pad, functional.silu, functional.softmax),
} - {torch.float}


def without_fake_device(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function that sees the traced tensors as C++ does: on the meta device."""
    with torch._C.DisableTorchFunction():
        return function(*args, **kwargs)


def place_of(tensor: Tensor) -> str:
    if not tensor.is_meta:
        return HOST
    with torch._C.DisableTorchFunctionSubclass():  # a lazy module's uninitialised parameters raise on most methods
        record = record_of(tensor)
    if record:
        return record.place
    if hasattr(type(tensor), "__tensor_flatten__"):  # a wrapper, such as a DTensor, is where its contents are
        return place_of(getattr(tensor, tensor.__tensor_flatten__()[0][0]))  # type: ignore[attr-defined]
    return META


def _place_named(device: Any) -> str:
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == GPU and device.index:
        raise Untraceable(f"the task uses {device}, and only one GPU is modelled")
    return device.type


class FakeDevice(TorchFunctionMode):
    """Answers questions about a tensor's device, and turns requests for cuda:0 into requests for the meta device."""

    def __init__(self, tracer: Tracer, memo: CallMemo) -> None:
        super().__init__()
        self._tracer, self._memo, self._made_up = tracer, memo, tracer.made_up
        self.reads_host_weights = True
        """False if the task never looks at weights that it makes on the host, which then need not be random."""
        self._constructors = _device._device_constructors()
        attribute = vars(torch._C.TensorBase)
        # These dispatch nothing that the tracer sees, and are most of all calls.
        self._plain = {attribute[name].__get__ for name in ("dtype", "grad", "ndim", "requires_grad", "shape")}
        self._plain |= {Tensor.dim, Tensor.is_floating_point, Tensor.numel, Tensor.size, torch._C._set_grad_enabled}
        # Each handler gets the original function, and then its arguments.
        self._handlers: dict[Any, Callable[..., Any]] = {
            attribute["device"].__get__: lambda _, x: _DEVICES[place_of(x)],
            attribute["is_cuda"].__get__: lambda _, x: place_of(x) == GPU,
            attribute["is_cpu"].__get__: lambda _, x: place_of(x) == HOST,
            attribute["is_meta"].__get__: lambda _, x: place_of(x) == META,
            Tensor.get_device: lambda _, x: 0 if place_of(x) == GPU else -1,
            Tensor.data_ptr: _address,
            attribute["data"].__set__: _set_data,
            attribute["grad"].__set__: self._set_gradient,
            torch._has_compatible_shallow_copy_type: lambda _, a, b: (place_of(a) == META) == (place_of(b) == META),
            torch.device: _parse_device,
            torch._C._nn._parse_to: _parse_device,
            Tensor.to: self._to,
            Tensor.cuda: self._cuda,
            Tensor.cpu: lambda _, x, **__: self._move(x, HOST),
            Tensor.type_as: lambda _, x, other: self._move(x, place_of(other), other.dtype),
            Tensor.item: self._item,
            Tensor.tolist: self._tolist,
            Tensor.numpy: self._on_values,
            Tensor.__array__: self._on_values,
            Tensor.__format__: lambda func, x, spec: format(x.item(), spec) if _is_number(x) else func(x, spec),
            Tensor.__getitem__: self._get_item,
            Tensor.__setitem__: _set_item,
            **dict.fromkeys((init.kaiming_uniform_, init.normal_, init.uniform_), self._draw_weights),
            Tensor.normal_: self._normal,
            torch.tensor: self._from_data,
            torch.as_tensor: self._from_data,
            torch.asarray: self._from_data,
            Tensor.new_tensor: self._new_tensor,
        }

    def run_backward(self, run_engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run the autograd engine with this mode on, for the sake of hooks and custom backward functions.

        PyTorch turns a mode off while that mode handles a call, and `Tensor.backward` is such a call.
        """
        tracer = self._tracer
        outer, stream = (tracer.caller, tracer.in_backward), tracer.streams.current
        tracer.caller, tracer.in_backward = ENGINE, True
        try:
            with self:
                return run_engine(*args, **kwargs)
        finally:
            tracer.caller, tracer.in_backward = outer
            tracer.streams.after_backward(stream)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._plain and not kwargs:
            return func(*args)
        tracer = self._tracer
        outer, tracer.caller = tracer.caller, func
        try:
            if self._made_up.first_integer_read is not None:
                unknown_shapes.check_sizes(func, args, kwargs)
            if handler := self._handlers.get(func):
                return handler(func, *args, **(kwargs or {}))
            if func in _PURE and not (types and types != (Tensor,)):
                return self._memo.call(func, args, kwargs)
            if not kwargs and func not in self._constructors:
                return func(*args)
            kwargs = kwargs or {}
            if kwargs.get("pin_memory"):
                kwargs["pin_memory"] = False
            device = kwargs.get("device")
            if device is None and func in self._constructors:
                device = _device.CURRENT_DEVICE
            if device is None or (place := _place_named(device)) == HOST:
                return func(*args, **kwargs)
            return self._call_in(place, func, *args, **kwargs | {"device": "meta"})
        finally:
            tracer.caller = outer

    def _call_in(self, place: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function that makes meta tensors, and have the tracer count them as being in `place`."""
        outer, self._tracer.requested_place = self._tracer.requested_place, place
        try:
            return func(*args, **kwargs)
        finally:
            self._tracer.requested_place = outer

    def _to(self, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) == 1 and type(args[0]) is torch.dtype and not kwargs and type(x) is Tensor:  # the usual case
            return x if x.dtype == args[0] else self._memo.call(func, (x, *args))
        dtype = kwargs.pop("dtype", None)
        device = kwargs.pop("device", None)
        flags = [arg for arg in args if isinstance(arg, bool)]
        for arg in (*args, kwargs.pop("other", None)):
            if isinstance(arg, Tensor):
                device, dtype = place_of(arg), arg.dtype
            elif isinstance(arg, torch.dtype) or arg is float or arg is int or arg is bool:
                dtype = arg
            elif arg is not None and not isinstance(arg, bool):
                device = arg
        kwargs.update(zip(("non_blocking", "copy"), flags, strict=False))
        return self._move(x, place_of(x) if device is None else _place_named(device), dtype, **kwargs)

    def _cuda(self, func: Any, x: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
        return self._move(x, _place_named(device or 0), non_blocking=non_blocking, **options)

    def _move(self, x: Tensor, place: str, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
        if place == place_of(x):
            return Tensor.to(x, dtype=dtype or x.dtype, **options)
        if place_of(x) == META:
            raise NotImplementedError("Cannot copy out of meta tensor; no data!")
        if not non_blocking and x.numel():
            self._tracer.streams.synchronize()
        if place == HOST and worth_tracking(x) and known(x):
            return Tensor.to(x, "cpu", dtype or x.dtype, **options)
        return self._call_in(place, Tensor.to, x, "meta", dtype or x.dtype, **options | {"copy": True})

    def _set_gradient(self, func: Any, x: Tensor, gradient: Tensor | None) -> None:
        """A tensor on the host may be real or traced, and PyTorch wants its gradient to be of the same kind."""
        if gradient is not None and gradient.is_meta != x.is_meta and place_of(x) == place_of(gradient) == HOST:
            own = getattr(gradient, "_local_tensor", gradient)
            like = self._unknown_like(own, HOST) if x.is_meta else torch.zeros(own.shape, dtype=own.dtype, device="cpu")
            gradient = like if own is gradient else type(gradient)(like, gradient._spec, requires_grad=False)  # type: ignore[attr-defined, call-overload]
        func(x, gradient)

    def _draw_weights(self, func: Any, tensor: Tensor, **kwargs: Any) -> Tensor:
        """Random numbers are drawn in place, so all that happens to a traced tensor is that its values are unknown."""
        if type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_floating_point() or tensor.dim() < 2:
            return func(tensor, **kwargs)
        if tensor.is_meta:
            if record := record_of(tensor):
                record.value = record.made_up = None
            return tensor
        is_uniform = func is not init.normal_ and tensor.dtype == torch.float32 and kwargs.get("generator") is None
        if self.reads_host_weights or not is_uniform:
            return func(tensor, **kwargs)
        host_random.put_off(tensor.numel())
        if worth_tracking(tensor):  # its values go with it to the GPU, so they must not be whatever lay in memory
            with torch._C._DisableTorchDispatch():
                tensor.detach().zero_()
        return tensor

    def _normal(self, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if tensor.is_meta and not torch.is_grad_enabled():
            return self._draw_weights(lambda x: func(x, *args, **kwargs), tensor)
        return func(tensor, *args, **kwargs)

    def _get_item(self, func: Any, x: Tensor, index: Any) -> Tensor:
        unknown_shapes.check_slices(x, index)
        parts = index if type(index) is tuple else (index,)
        if any(map(_is_list_of_positions, parts)) and place_of(x) == GPU:
            # PyTorch would make such a list a meta tensor itself, whose values the tracer never sees.
            index = tuple(
                self._from_data(torch.tensor, part, device=CUDA) if _is_list_of_positions(part) else part
                for part in parts
            )
        return func(x, index)

    def _item(self, func: Any, x: Tensor) -> Any:
        return mark(func(x)) if holds_made_up(x) and not self._tracer.assumed_scalars else func(x)

    def _tolist(self, func: Any, x: Tensor) -> Any:
        return mark(self._on_values(func, x)) if holds_made_up(x) else self._on_values(func, x)

    def _on_values(self, func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return func(self._values_of(x), *args, **kwargs)

    def _values_of(self, x: Tensor) -> Tensor:
        if not (x.is_meta and record_of(x)):
            return x
        self._tracer.irregular_calls += 1
        self._tracer.streams.synchronize()
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            return self._made_up.tensor(x)

    def _from_data(self, func: Any, data: Any, *args: Any, **kwargs: Any) -> Tensor:
        kwargs = dict(zip(("dtype", "device"), args, strict=False)) | kwargs
        kwargs.pop("pin_memory", None)
        device = kwargs.pop("device", None)
        device = _device.CURRENT_DEVICE if device is None else device
        requires_grad = kwargs.pop("requires_grad", False)
        if isinstance(data, Tensor):
            place = place_of(data) if device is None else _place_named(device)
            copy = func is torch.tensor
            made = self._move(data.detach() if copy else data, place, kwargs.get("dtype"), copy=copy)
        else:
            host = func(self._read_all(data), device="cpu", **kwargs)
            place = HOST if device is None else _place_named(device)
            made = self._unknown_like(host, place) if holds_made_up(data) else self._move(host, place)
        return made.requires_grad_() if requires_grad else made

    def _read_all(self, data: Any) -> Any:
        if isinstance(data, list | tuple):
            return [self._read_all(item) for item in data]
        return self._values_of(data) if isinstance(data, Tensor) else data

    def _unknown_like(self, host: Tensor, place: str) -> Tensor:
        made = self._call_in(place, torch.empty, host.shape, dtype=host.dtype, device="meta")
        if record := record_of(made):
            record.made_up = host.flatten()[0].item() if host.numel() == 1 else None
        return made

    def _new_tensor(self, func: Any, x: Tensor, data: Any, **kwargs: Any) -> Tensor:
        given = {name: value for name, value in kwargs.items() if value is not None}
        return self._from_data(torch.tensor, data, **{"dtype": x.dtype, "device": place_of(x)} | given)


def _parse_device(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Turns device 0 into "cuda:0", which PyTorch itself does only when it has a GPU."""
    return func(f"cuda:{args[0]}", *args[1:], **kwargs) if args and type(args[0]) is int else func(*args, **kwargs)


def _address(func: Any, x: Tensor) -> int:
    """A `data_ptr` that differs between storages, as meta tensors' do not. Libraries find tied weights by it."""
    return func(x) + (x.untyped_storage()._cdata << 16 if record_of(x) else 0)


def _set_data(func: Any, x: Tensor, data: Tensor) -> None:
    if x.is_meta == data.is_meta:
        func(x, data)
    else:  # PyTorch allows this between the CPU and CUDA, and that is how `Module.to` keeps tied weights tied
        other = data.detach().requires_grad_(x.requires_grad)
        torch._C._swap_tensor_impl(x, other)


def _is_number(x: Tensor) -> bool:
    return not x.dim() and place_of(x) != META


def _is_list_of_positions(part: Any) -> bool:
    return type(part) is list and bool(part) and all(type(each) is int for each in part)


def _set_item(func: Any, x: Tensor, index: Any, value: Any) -> None:
    if x.is_meta and isinstance(value, int | float):  # for CUDA, a number stays on the host
        value = torch.scalar_tensor(value, dtype=x.dtype, device="cpu")
    func(x, index, value)
