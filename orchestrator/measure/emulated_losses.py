"""With emulated peers the model is not the real one, so what says how its training went is not reported."""

import re

from ..protocol.messages import Metrics, RowWarning, Sample, Send, Update

_LOSS = re.compile(r"loss|perplexity|accuracy|grad_?norm|(^|[^a-z])(ppl|acc|nll)([^a-z]|$)", re.IGNORECASE)
_WARNING = "the other ranks are emulated, so losses are left out, and nothing else computed from tensors' values holds"


def without_losses(send: Send) -> Send:
    """Losses are known by their names."""

    def send_the_rest(update: Update) -> None:
        if isinstance(update, Sample) and update.name != "step_s":
            send(RowWarning(_WARNING))
            if _LOSS.search(update.name):
                return
        elif isinstance(update, Metrics) and not all(name.endswith(("_s", "_bytes")) for name in update.values):
            send(RowWarning(_WARNING))
            update = Metrics({name: None if _LOSS.search(name) else value for name, value in update.values.items()})
        send(update)

    return send_the_rest
