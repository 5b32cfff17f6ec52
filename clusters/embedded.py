"""A private Ray that lives as long as one command, on loopback only."""

import contextlib
import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator

from orchestrator.sockets import private_folder

from . import lean, offline

_OTHER_CLUSTERS = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_AUTH_TOKEN_PATH")
_RUNTIME_ENVIRONMENTS = ("RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_RUNTIME_ENV_HOOK")  # no agent is there to set one up


@contextlib.contextmanager
def start(cpus: int, gpus: int) -> Iterator[None]:
    offline.prepare(loopback=True)
    folder = private_folder()
    for name in (*_OTHER_CLUSTERS, *_RUNTIME_ENVIRONMENTS):
        os.environ.pop(name, None)
    os.environ.update(
        RAY_TMPDIR=folder,
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),  # other users of this machine can reach loopback too
        RAY_memory_monitor_refresh_ms="0",  # it would kill a worker; the watchdog stops the trial that is at fault
        RAY_worker_niceness="0",  # every trial has the command's priority, whether or not the zygote is its ancestor
    )
    janitor = subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.janitor", str(os.getsid(0)), folder],
        stdin=subprocess.PIPE,
        start_new_session=True,
    )
    import ray

    # Ray prints its news to stdout, also as it starts and stops, and stdout is for results.
    with contextlib.redirect_stdout(sys.stderr):
        try:
            with lean.starting(), offline.starting(), _hang_ups_blocked():
                ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    include_dashboard=False,
                    object_store_memory=256 * 2**20,
                    log_to_driver=False,
                    logging_level=logging.ERROR,
                )
            yield
        finally:
            ray.shutdown()
            janitor.communicate()
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _hang_ups_blocked() -> Iterator[None]:
    """Ray's daemons inherit this. If a closing terminal ended them, Ray could end us with no tables written."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def is_alive() -> bool:
    from ray._private import worker

    return not any(name in ("raylet", "gcs_server") for name, _ in worker._global_node.dead_processes())
