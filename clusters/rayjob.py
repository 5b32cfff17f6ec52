"""What a KubeRay RayJob needs in order to run a sweep: its files as a ConfigMap, and its entrypoint."""

import base64
import shlex
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import InputError

_CONFIG_MAP_BYTES = 900_000  # Kubernetes takes 1 MiB
_SENT = "/sent"


class SentFile(NamedTuple):
    key: str
    path: str  # on the head
    content: str
    binary: bool  # then the content is in base64


def sent_files(files: set[Path]) -> list[SentFile]:
    """Each file, to be mounted at its own absolute path below one folder."""
    if sum(file.stat().st_size for file in files) > _CONFIG_MAP_BYTES:
        raise InputError("the sweep's files are too large for a ConfigMap; give the task a folder of its own")
    sent = []
    for number, file in enumerate(sorted(files), 1):
        data = file.read_bytes()
        text = data.decode(errors="surrogateescape")
        binary = not "".join(text.split("\n")).expandtabs().isprintable()
        content = base64.b64encode(data).decode() if binary else text
        sent.append(SentFile(f"file-{number}", f"{_SENT}{file}", content, binary))
    return sent


def entrypoint(words: list[str], out: str, has_files: bool) -> str:
    """KubeRay pastes this, unquoted, after `ray job submit --` in a shell script. So it must be one simple command."""
    cwd = shlex.quote(f"{_SENT}{Path.cwd().resolve()}" if has_files else "/results")
    run = shlex.join(["vramsweep", "run", *words, "--address", "auto", "--wait", "--out", out])
    command = shlex.join(["bash", "-c", f"mkdir -p {cwd} && cd {cwd} && exec {run}"])
    # That script is a container's argument, in which Kubernetes rewrites $$ and $(NAME). Empty quotes break them up.
    return command.replace("$", "$''")
