"""The manual's examples run, its commands parse, and its links and tables are whole."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
from manual import PAGES, ROOT, read_blocks, read_commands
from support import rows, write

from orchestrator.cli import main
from orchestrator.protocol.columns import OWN
from orchestrator.sweep import document, locate
from orchestrator.sweep.load import load_sweep

pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "# runs anywhere" in page.read_text()], ids=lambda page: page.name
)
def test_examples_run(here, page):
    shutil.copytree(ROOT / "examples", here / "examples")
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for language, text in read_blocks(page, "sh", "python"):
        if named := re.match(r"# (\w+\.py)\n", text):
            write(named[1], text)
        elif text.startswith("# runs anywhere"):
            command = ["bash", "-euc", text] if language == "sh" else [sys.executable, "-c", text]
            done = subprocess.run(command, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr


@pages
def test_commands_parse(page):
    for arguments in read_commands(page):
        command = main
        while isinstance(command, click.Group):
            command = command.commands[arguments.pop(0)]
        assert command.make_context(command.name, arguments)


@pages
def test_sweep_files_are_valid(here, page):
    for _, text in read_blocks(page, "yaml"):
        if "task" in document.parse(text, page.name):
            assert load_sweep(write("sweep.yaml", text)).all_points


@pages
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_column_preset_and_page_is_listed():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in (*OWN, *locate.presets()) if f"`{name}`" not in text] == []
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_the_demo_has_points_that_fit_and_points_that_do_not(here):
    assert {row["status"] for row in rows("run", ROOT / "examples/demo.yaml")} == {"ok", "oom"}
