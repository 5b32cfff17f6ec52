"""How a shim declares what it patches. A target that the installed library lacks ends the prediction.

A target is written "module:attribute.attribute", or "namespace::operator.overload" for one of the dispatcher's.
"""

import functools
import importlib.metadata
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch._C import DispatchKey
from wrapt import register_post_import_hook

from ..errors import Untraceable

# A kernel stays registered as long as its library object lives. `torch.library` would refuse meta kernels for
# composite operators, so these are the dispatcher's own.
_kernel_libraries: dict[str, dict[str, Any]] = {}  # by group and namespace


def require(target: str) -> Any:
    """The target's present value."""
    try:
        return _operator(target) if "::" in target else pkgutil.resolve_name(target)
    except (AttributeError, ImportError):
        raise missing(target) from None


def replace(target: str, value: Any, *, required: bool = True) -> None:
    """`required` is False where this version or build of the library is known to lack the target, which is added."""
    if required:
        require(target)
    setattr(*_owner_and_name(target), value)


def distinct(replacement: Any) -> Any:
    """For a function that replaces several of torch's: Dynamo lists those, and refuses to find one twice."""
    return (
        (lambda *args, **kwargs: replacement(*args, **kwargs)) if isinstance(replacement, FunctionType) else replacement
    )


def wrap(target: str, wrapper: Callable[..., Any], *, static: bool = False) -> None:
    """Have calls of a function or a method go to `wrapper(original, *args, **kwargs)`."""
    original = require(target)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    replace(target, staticmethod(wrapped) if static else wrapped)


def wrap_everywhere(target: str, wrapper: Callable[..., Any]) -> None:
    """`wrap` for a module's function, also in the modules that have already imported it.

    A plain Python function is changed in place, which reaches those that have imported it under another name too.
    """
    original = require(target)
    if isinstance(original, FunctionType) and not original.__closure__:
        copy = FunctionType(original.__code__, original.__globals__, argdefs=original.__defaults__)
        copy.__kwdefaults__ = original.__kwdefaults__
        original.__code__, original.__defaults__ = _forward.__code__, None
        original.__kwdefaults__ = {"_to": functools.partial(wrapper, copy)}
        vars(original)["__wrapped__"] = copy  # for its signature
    else:
        wrap(target, wrapper)
        replace_everywhere({original: require(target)}, {target.partition(":")[2]})


def _forward(*args: Any, _to: Callable[..., Any], **kwargs: Any) -> Any:
    return _to(*args, **kwargs)


def replace_everywhere(replacements: dict[Any, Any], names: set[str], but_not: Collection[str] = ()) -> None:
    """Replace these functions in every imported module that holds one under one of these names."""
    by_id = {id(original): replacement for original, replacement in replacements.items()}
    for module_name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and module_name not in but_not:
            attributes = object.__getattribute__(module, "__dict__")  # a lazy module would import itself
            for name in names & attributes.keys():
                attributes[name] = by_id.get(id(attributes[name]), attributes[name])


@contextmanager
def replaced(target: str, value: Any) -> Iterator[None]:
    """`replace`, until the block ends."""
    require(target)
    with overridden(*_owner_and_name(target), value):
        yield


@contextmanager
def overridden(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of one object until the block ends."""
    was_own, before = name in vars(owner), getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if was_own:
            setattr(owner, name, before)
        else:
            delattr(owner, name)


def replace_kernel(operator: str, kernel: Any, *keys: str, group: str = "") -> None:
    """Replace an operator's kernel under these dispatch keys. Name a `group` to undo it with `restore_kernels`."""
    try:
        torch._C._dispatch_find_schema_or_throw(*operator.partition(".")[::2])
    except RuntimeError:
        raise missing(operator) from None
    namespace, _, name = operator.partition("::")
    libraries = _kernel_libraries.setdefault(group, {})
    if namespace not in libraries:
        libraries[namespace] = torch._C._dispatch_library("IMPL", namespace, "")
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns of a kernel that replaces another
        for key in keys:
            libraries[namespace].impl(name, key, kernel, False)


def restore_kernels(group: str) -> None:
    for library in _kernel_libraries.pop(group, {}).values():
        library.reset()


def skip_python_dispatch(operator: str, group: str = "") -> None:
    """Have an operator go straight to its kernel, unseen by the tracer."""
    replace_kernel(operator, torch.library.fallthrough_kernel, "Python", group=group)


def trace_inside(operator: str, kernel: Callable[..., Any] | None = None) -> None:
    """Have the tracer see the operators that `kernel` calls, in place of this one.

    The default is the operator's own kernel for all devices.
    """
    kernel = kernel or functools.partial(require(operator)._op_dk, DispatchKey.CompositeExplicitAutograd)
    replace_kernel(operator, kernel, "Meta")
    skip_python_dispatch(operator)


def has_kernel(operator: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator, key)


def when_imported(module: str, install: Callable[[], None]) -> None:
    """Call `install` as soon as anything has imported this module, which may be now."""
    library = _library_of(module)

    def check_exists(package: ModuleType) -> None:
        # The hook of a module that has been renamed would never run.
        folders = getattr(package, "__path__", [])
        for part in module.split(".")[1:]:
            if (spec := PathFinder.find_spec(part, folders)) is None:
                raise missing(module)
            folders = spec.submodule_search_locations or []

    def run(_: ModuleType) -> None:
        try:
            install()
        except Exception as error:  # the importer might catch it, and go on with half of the patches
            raise Untraceable(f"{module} of {library} {_version(library)} cannot be patched: {error!r}") from error

    register_post_import_hook(check_exists, library)
    register_post_import_hook(run, module)


def is_at_least(library: str, *version: int) -> bool:
    """For a target that exists only from some version on."""
    return tuple(map(int, re.findall(r"\d+", _version(library)))) >= version


def missing(target: str) -> Untraceable:
    library = _library_of(target)
    return Untraceable(f"prediction needs {target}, which {library} {_version(library)} does not have")


def _operator(target: str) -> Any:
    namespace, _, operator = target.partition("::")
    name, _, overload = operator.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def _owner_and_name(target: str) -> tuple[Any, str]:
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    return require(f"{module}:{owner}"), name


def _library_of(target: str) -> str:
    first = re.split("[.:]", target)[0]
    return "torch" if first == "aten" else first


def _version(library: str) -> str:
    # A library that is still being imported may not have set its __version__ yet.
    return getattr(sys.modules.get(library), "__version__", None) or importlib.metadata.version(library)
