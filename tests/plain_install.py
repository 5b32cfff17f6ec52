"""An environment like that of `pip install .`, with no extras. It links to the packages that are installed here."""

import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from support import write

from orchestrator.executors.ray import code_upload


def _needed(name, extras, seen):
    """The distribution, and all that it requires."""
    if (key := (name.lower(), *sorted(extras))) not in seen:
        seen.add(key)
        yield (distribution := metadata.distribution(name))
        for required in map(Requirement, distribution.requires or ()):
            if not required.marker or any(required.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                yield from _needed(required.name, required.extras, seen)


def plain_install(folder):
    """Returns the folder of its commands."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    code_upload.copy_package(packages)
    for distribution in _needed("vramsweep", (), set()):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not top.startswith("__editable__") and not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    for name in ("vramsweep", "ray"):
        [entry] = metadata.distribution(name).entry_points.select(group="console_scripts", name=name)
        script = (
            f"#!{folder}/bin/python\nimport sys\nfrom {entry.module} import {entry.attr}\nsys.exit({entry.attr}())\n"
        )
        write(folder / "bin" / name, script).chmod(0o755)
    return folder / "bin"
