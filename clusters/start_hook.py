"""For RAY_START_HOOK: makes `ray start` leave out two servers that an attached sweep has no use for.

This is private API, which is why Ray is pinned to one minor version.
"""

from typing import Any
from unittest import mock


def lean(settings: Any, head: bool) -> None:
    """Ray calls this with its RayParams, before it starts anything."""
    from ray._private.node import Node

    # No flag turns Ray Client off. With grpcio it takes port 10001, and without it any port for it is an error.
    settings.ray_client_server_port = None
    # The API server probes cloud metadata services even with the dashboard and the statistics off.
    mock.patch.object(Node, "start_api_server").start()
