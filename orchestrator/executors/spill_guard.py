"""Makes a trial that outgrows its GPU end as `oom`, also where the GPU itself would let it go on."""

import dataclasses
from collections.abc import Sequence

from ..machine import spilling
from ..machine.hardware import Gpu
from ..protocol.cards import NEIGHBOUR_BYTES, nccl_bytes
from ..protocol.columns import Columns
from ..protocol.orders import TaskCall
from ..protocol.status import Status
from ..units import show_bytes


class SpillGuard:
    def __init__(self, call: TaskCall, gpus: Sequence[Gpu], trials_on_each: int = 1) -> None:
        """Make it just before the trial starts. On other GPUs, it changes nothing."""
        self.capped_call, self._taken_by_others, self._is_binding = call, 0, False
        if rooms := [room for gpu in gpus if (room := spilling.room_on(gpu))]:
            sharers = trials_on_each * -(-call.real_ranks // len(gpus))
            usual, now = (
                max(min(sizes) // sharers - nccl_bytes(call.world_size), 1) for sizes in zip(*rooms, strict=True)
            )
            self._is_binding = call.cap is None or now < call.cap
            self._usual = min(call.cap or usual, usual)
            if self._is_binding:
                self.capped_call = dataclasses.replace(call, params=call.params | {"memory_limit": now})
                self._taken_by_others = self._usual - now

    def explain(self, columns: Columns) -> None:
        """Add to an OOM's columns where its cap came from, and whether other programs may be to blame."""
        if not self._is_binding or columns.status != Status.OOM:
            return
        why = f"capped at {show_bytes(self.capped_call.cap or 0)}, because this GPU would go on in the host's memory"
        columns.warnings = "; ".join(filter(None, (columns.warnings, why)))
        if self._taken_by_others > NEIGHBOUR_BYTES and (columns.oom_requested_bytes or 0) <= self._usual:
            columns.neighbour_oom = True
            columns.neighbour_bytes = columns.neighbour_bytes or self._taken_by_others
