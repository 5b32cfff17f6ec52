"""Reads a Triton kernel's source to see which of its arguments it writes to."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from orchestrator.tasks.signatures import get_signature


@cache
def written_parameters(function: Callable[..., Any]) -> set[str]:
    """Those from which the address of a store may be computed. All of them, if there is no source."""
    parameters = set(get_signature(function).parameters)
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, SyntaxError):
        return parameters
    written = {name for node in nodes for address in _addresses(node, function) for name in _names(address)}
    assignments = list(_assignments(nodes))
    while more := {name for targets, sources in assignments if targets & written for name in sources} - written:
        written |= more
    return written & parameters


def _addresses(node: ast.AST, function: Callable[..., Any]) -> list[ast.expr]:
    """The expressions through which a call may write."""
    if not isinstance(node, ast.Call):
        return []
    name = _callee(node)
    if name in ("store", "scatter") or name.startswith("atomic_"):  # `tl.store(address, ...)`, or `descriptor.store`
        return [node.func, *node.args[:1], *(each.value for each in node.keywords if each.arg == "pointer")]
    helper = getattr(function.__globals__.get(name), "fn", None)
    if inspect.isfunction(helper) and helper is not function:
        given = dict(zip(get_signature(helper).parameters, node.args, strict=False))
        given |= {each.arg: each.value for each in node.keywords if each.arg}
        return [given[parameter] for parameter in written_parameters(helper) & given.keys()]
    return []


def _assignments(nodes: list[ast.AST]) -> Iterator[tuple[set[str], set[str]]]:
    """The names on the left and on the right of each."""
    for node in nodes:
        if isinstance(node, ast.Assign):
            yield {name for target in node.targets for name in _names(target)}, _names(node.value)
        elif isinstance(node, ast.AugAssign | ast.AnnAssign) and node.value:
            yield _names(node.target), _names(node.value)


def _names(node: ast.AST) -> set[str]:
    """Without those inside a load: what is read through an address is not that address."""
    if isinstance(node, ast.Call) and _callee(node) == "load":
        return set()
    if isinstance(node, ast.Name):
        return {node.id}
    return {name for child in ast.iter_child_nodes(node) for name in _names(child)}


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")
