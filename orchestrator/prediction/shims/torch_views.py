"""Lets views pass the tracer by. They allocate nothing, and are nearly half of all that a model dispatches.

A tensor subclass with kernels of its own must see its views, and so must another dispatch mode. So as soon as either
appears, views go the slow way again, and so do the calls that call_memo.py would answer.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from ..tracing.call_memo import CallMemo
from ..tracing.fake_device import without_fake_device
from .patching import replace, replace_kernel, restore_kernels, skip_python_dispatch, wrap

_VIEWS = """_reshape_alias _unsafe_view alias as_strided detach expand permute select.int slice.Tensor split.Tensor
    split_with_sizes squeeze squeeze.dim squeeze.dims t transpose.int unbind.int unsqueeze view"""
_GROUP = "views"


@cache
def prepare() -> None:
    for name in _VIEWS.split():
        skip_python_dispatch(f"aten::{name}", _GROUP)


def show_everything(memo: CallMemo) -> None:
    restore_kernels(_GROUP)
    memo.enabled = False


def install(memo: CallMemo) -> None:
    """Call it after the tracer has been entered."""

    def on_new_subclass(subclass: Any, **options: Any) -> None:
        if subclass.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            show_everything(memo)
        super(torch.Tensor, subclass).__init_subclass__(**options)

    def after_showing_everything(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        show_everything(memo)
        return function(*args, **kwargs)

    prepare()
    # Its own meta kernel is written in Python, and slow.
    replace_kernel("aten::_reshape_alias", partial(without_fake_device, torch.as_strided), "Meta")
    replace("torch:Tensor.__init_subclass__", classmethod(on_new_subclass))
    wrap("torch:Tensor._make_wrapper_subclass", after_showing_everything, static=True)
    wrap("torch.utils._python_dispatch:TorchDispatchMode.__enter__", after_showing_everything)
