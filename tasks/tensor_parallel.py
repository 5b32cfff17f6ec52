"""Splits each layer's attention by heads and its MLP by columns. Embeddings, norms and the head stay whole."""

from typing import Any

from orchestrator import Trial

_BY_COLUMNS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
_BY_ROWS = ("self_attn.o_proj", "mlp.down_proj")


def split_layers(trial: Trial, model: Any, mesh: Any) -> None:
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    layers = getattr(model.get_decoder(), "layers", None)
    if problem := _why_not(layers):
        trial.skip(f"tp cannot split a {model.config.model_type} model: {problem}")
    assert layers
    attention = [layer.self_attn for layer in layers]
    heads = {part.out_features // each.head_dim for each in attention for part in (each.q_proj, each.k_proj)}
    widths = {layer.mlp.up_proj.out_features for layer in layers}
    for counts, what in ((heads, "heads"), (widths, "columns of the MLP")):
        if uneven := [count for count in sorted(counts) if count % trial.world_size]:
            reason = f"tp cannot split {uneven[0]:,} {what} among {trial.world_size} ranks"
            trial.skip(reason, at_most={"world_size": min(heads)})
    for layer in layers:
        plan = {name: ColwiseParallel() for name in _BY_COLUMNS} | {name: RowwiseParallel() for name in _BY_ROWS}
        parallelize_module(layer, mesh, plan)  # type: ignore[arg-type]


def _why_not(layers: Any) -> str | None:
    if not layers:
        return "it has no list of decoder layers"
    for layer in layers:
        modules = dict(layer.named_modules())
        if missing := [name for name in (*_BY_COLUMNS, *_BY_ROWS) if name not in modules]:
            return f"a layer has no {missing[0]}"
        # Anything else in the attention must serve each head alike, as a norm of one head's size does.
        size = getattr(layer.self_attn, "head_dim", None)
        for name, parameter in layer.self_attn.named_parameters():
            if f"self_attn.{name.partition('.')[0]}" not in (*_BY_COLUMNS, *_BY_ROWS) and parameter.shape != (size,):
                return f"self_attn.{name} spans the heads"
        if size is None:
            return "its attention does not say how large a head is"
    return None
