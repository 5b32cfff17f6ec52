"""Reads the code blocks and the commands of the README and the manual."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_blocks(page, *languages):
    """Return the (language, text) of each fenced block in one of `languages`."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(language, text) for language, text in blocks if language in languages]


def read_commands(page):
    """Return the arguments of each `vramsweep` command in the page's shell blocks."""
    script = "".join(text for _, text in read_blocks(page, "sh")).replace("\\\n", " ")
    lines = re.findall(r"^vramsweep (.*)", script, re.MULTILINE)
    return [shlex.split(re.split(r" (?:>|\||&&) ", line)[0], comments=True) for line in lines]
