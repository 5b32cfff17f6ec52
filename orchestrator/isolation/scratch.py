"""The scratch directory of one trial, which holds `trial.folder` and a prediction's changes to files."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator

from ..prediction.sandbox import caches

# multiprocessing's sockets lie up to 60 bytes deeper in a prediction, and a socket's path has at most 107.
_MAX_PARENT_BYTES = 47


@contextlib.contextmanager
def reserve_scratch_directory(is_prediction: bool) -> Iterator[str]:
    """Yield a path that the trial creates if it needs it. Afterwards, keep its new cache files and delete the rest."""
    parent = os.path.realpath(tempfile.gettempdir())
    if is_prediction and len(os.fsencode(parent)) > _MAX_PARENT_BYTES:
        parent = "/tmp"
    scratch = os.path.join(parent, f"vramsweep-{uuid.uuid4().hex[:12]}")
    try:
        yield scratch
        caches.publish_new_files(scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
