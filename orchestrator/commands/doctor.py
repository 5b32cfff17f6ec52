"""Examines this machine, or each node of a cluster."""

from ..executors.ray import code_upload
from ..machine import diagnostics


def doctor(address: str | None) -> list[diagnostics.Check]:
    if not address:
        return diagnostics.examine()
    from orchestrator.clusters import attached

    with code_upload.staged(None) as modules, attached.connect(address, modules):
        from ..executors.ray.discovery import examine_cluster  # it imports Ray, which must come after `connect`

        return examine_cluster()
