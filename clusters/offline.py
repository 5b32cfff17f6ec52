"""Ray's defaults contact outside addresses. These settings stop that, and some count only before `import ray`."""

import contextlib
import os
import signal
import sys
import warnings
from collections.abc import Iterator

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # `ray start` posts a report even with the statistics off
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would ship the project and start workers through uv
}
# Without this Ray opens a socket towards 8.8.8.8 to learn its own address, even when it is given 127.0.0.1.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def prepare(loopback: bool) -> None:
    wanted = QUIET | (LOOPBACK if loopback else {})
    if "ray" in sys.modules and any(os.environ.get(name) != value for name, value in wanted.items()):
        raise RuntimeError("Ray was imported before its network settings were applied")
    os.environ.update(wanted)
    if path := os.environ.get("PYTHONPATH"):  # Ray's processes start in another folder
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Around `ray.init`, which would put the working directory on the workers' path, and takes SIGTERM for itself."""
    on_term = signal.getsignal(signal.SIGTERM)
    try:
        with contextlib.chdir("/"), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        signal.signal(signal.SIGTERM, on_term)
