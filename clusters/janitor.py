"""Waits for the driver to go, however it goes, then ends what is left of its embedded Ray and deletes its folder."""

import contextlib
import os
import shutil
import sys

import psutil


def _is_ours(process: psutil.Process, folder: str, session: int) -> bool:
    """Ray's processes stay in the driver's session. Each names the folder or, once renamed, logs there."""
    if os.getsid(process.pid) != session or not process.name().startswith(("ray", "gcs_server", "python")):
        return False
    places = (*process.cmdline(), *(file.path for file in process.open_files()))
    return any(os.path.join(folder, "") in place for place in places)


def main() -> None:
    session, folder = int(sys.argv[1]), sys.argv[2]
    driver = os.getppid()
    sys.stdin.buffer.read()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid != driver and _is_ours(process, folder, session):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
