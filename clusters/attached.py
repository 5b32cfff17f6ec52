"""Joins a running cluster as a driver. Leaving it stops nothing but our own tasks."""

import contextlib
import ipaddress
import logging
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from orchestrator.errors import InputError

from . import offline

_CONNECT_SECONDS = 10
TOKEN_ADVICE = (
    "the token is wrong or missing; put the cluster's token in RAY_AUTH_TOKEN, or in the file that "
    "RAY_AUTH_TOKEN_PATH names. For a cluster without one, set RAY_AUTH_MODE=disabled"
)


def resolve(address: str) -> tuple[str, int]:
    """Done here and not by Ray, whose settings depend on the answer and are read as it is imported."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS", "auto")
    if address == "auto":
        address = _running_here()
    if "://" in address:
        raise InputError(
            f"--address {address}: give the head's host:port (6379 by default), from a machine of the cluster; "
            "from elsewhere, use `vramsweep cluster submit`"
        )
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit() or int(port) > 65535:
        raise InputError(f"--address {address}: give auto or host:port, such as 10.0.0.5:6379")
    return host.strip("[]"), int(port)


def _running_here() -> str:
    """The cluster that `ray start` last joined on this machine, or else the only one that has a node here."""
    running = {
        word.partition("=")[2]
        for process in psutil.process_iter(["name", "cmdline"])
        if process.info["name"] == "raylet"
        for word in process.info["cmdline"] or ()
        if word.startswith("--gcs-address=") and not any("/vs-" in other for other in process.info["cmdline"])
    }
    base = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    with contextlib.suppress(OSError):
        if (noted := Path(base, "ray", "ray_current_cluster").read_text().strip()) in running:
            return noted
    if len(running) != 1:
        found = f"several run here ({', '.join(sorted(running))})" if running else "none runs on this machine"
        raise InputError(f"--address auto: of Ray clusters, {found}; give host:port")
    return running.pop()


@contextlib.contextmanager
def connect(address: str, modules: list[str]) -> Iterator[None]:
    """`modules` are package folders that the workers will be able to import."""
    host, port = resolve(address)
    try:  # Ray would retry for minutes
        with socket.create_connection((host, port), _CONNECT_SECONDS) as probe:
            own_ip = probe.getsockname()[0]
    except OSError as error:
        raise InputError(f"--address {address}: nothing answers at {host}:{port} ({error.strerror or error})") from None
    offline.prepare(loopback=ipaddress.ip_address(own_ip).is_loopback)
    os.environ.pop("RAY_ADDRESS", None)
    import ray

    # Ray prints its news to stdout, also as it starts and stops, and stdout is for results.
    with contextlib.redirect_stdout(sys.stderr):
        try:
            try:
                with offline.starting():
                    ray.init(
                        address=f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
                        runtime_env={"py_modules": modules},
                        log_to_driver=False,
                        logging_level=logging.ERROR,
                        _node_ip_address=own_ip,
                    )
            except ray.exceptions.AuthenticationError:
                raise InputError(f"--address {address}: {TOKEN_ADVICE}") from None
            except (ConnectionError, RuntimeError, ValueError) as error:  # among them, other versions of Ray or Python
                raise InputError(f"--address {address}: {' '.join(str(error).split())}") from None
            yield
        finally:
            ray.shutdown()
