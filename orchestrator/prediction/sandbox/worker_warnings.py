"""Passes warnings from a prediction's worker processes, which cannot send to its row, through its scratch directory."""

import io
import os

_FILE_NAME = "worker-warnings"


def record(scratch: str, message: str) -> None:
    with io.FileIO(os.path.join(scratch, _FILE_NAME), "a") as file:
        file.write(os.fsencode(message) + b"\0")


def read_all(scratch: str) -> list[str]:
    """Return each distinct message once."""
    with io.FileIO(os.path.join(scratch, _FILE_NAME), "a+") as file:
        file.seek(0)
        return [os.fsdecode(message) for message in dict.fromkeys(file.readall().split(b"\0")) if message]
