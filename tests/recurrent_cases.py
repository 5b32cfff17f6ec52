"""Recurrent layers, by their settings in tests/data/recurrent.json. scripts/record-traces records them on a GPU."""

import torch
from torch.nn.utils.rnn import pack_padded_sequence


def forward(kind, inputs, hidden, depth, steps, batch, dtype="float32", training=True, packed=False, **options):
    """Makes the layer and its input, and returns the work. Packed, all sequences but one are half as long."""
    where = {"device": "cuda", "dtype": getattr(torch, dtype)}
    layer = getattr(torch.nn, kind)(inputs, hidden, depth, **options, **where).train(training)
    x = torch.zeros(steps, batch, inputs, **where)
    if packed:
        x = pack_padded_sequence(x, [steps] + [max(steps // 2, 1)] * (batch - 1))
    return torch.set_grad_enabled(training)(lambda: layer(x))
