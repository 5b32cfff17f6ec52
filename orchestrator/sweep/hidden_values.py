"""Parameter values that contain a secret.

A point holds the redacted text, so ids, rows, searches and messages never contain the secret. Only the call that a
worker receives has the real value.
"""

import hashlib
import os
from functools import cache
from typing import Any

from ..protocol.columns import distinct
from ..redaction import map_leaves
from .files import PathValue

_DIGEST_ITERATIONS = 600_000


class HiddenValue(str):
    real_value: Any
    secrets: list[tuple[str, str]]
    """Each secret in `real_value`, after the name of the environment variable from which `debug` reads it."""


class HiddenPath(HiddenValue, PathValue):
    """Its `path` is the real one."""


def reveal_secrets(value: Any) -> Any:
    """Return `value` with each HiddenValue in it replaced by its real value."""
    return map_leaves(value, lambda leaf: leaf.real_value if isinstance(leaf, HiddenValue) else leaf)


def collect_secrets(value: Any) -> dict[str, str]:
    """Return the secrets of each HiddenValue in `value`, by distinct variable names."""
    leaves: list[Any] = []
    map_leaves(value, leaves.append)
    found = dict.fromkeys(entry for leaf in leaves if isinstance(leaf, HiddenValue) for entry in leaf.secrets)
    return dict(zip(distinct([name for name, _ in found]), (secret for _, secret in found), strict=True))


@cache
def digest_secret(secret: str) -> str:
    """Return a short, slow digest, which detects a changed secret and is costly to test guesses against."""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(secret), b"vramsweep", _DIGEST_ITERATIONS, dklen=4).hex()
