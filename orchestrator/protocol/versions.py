"""Parses version strings such as 2.11.0+cu130."""

import re


def parse_release(version: str) -> tuple[int, ...]:
    """Return the major and the minor number."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
