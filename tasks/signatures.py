"""Reads the signature of a function whose annotations may name something that is undefined at run time."""

import inspect
import sys
from collections.abc import Callable
from typing import Any


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, with a `ForwardRef` for each undefined name, such as one imported under `TYPE_CHECKING`.

    Python 3.14 defers annotations until they are read, and by default raises NameError for such a name.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)
