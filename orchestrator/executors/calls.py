"""Turns a point into the call that a worker is sent."""

import os

from ..params import Source, WeightsOf
from ..protocol.orders import ADAPTER_OF, Asset, TaskCall
from ..sweep.files import Checkpoint, ModelValue, PathValue, plain
from ..sweep.hidden_values import collect_secrets, reveal_secrets
from ..sweep.points import Point


def call_of(point: Point) -> TaskCall:
    arguments, assets = {}, {}
    params = point.params
    with_random_weights = {
        marker.model
        for name, param in point.task.params.items()
        if (marker := param.marker(WeightsOf)) and params[name] == "random"
    }
    for name, value in reveal_secrets(point.arguments).items():
        if isinstance(value, ModelValue):
            checkpoint, weights = value.checkpoint, name not in with_random_weights
            assets[name] = _model_asset(checkpoint.base or checkpoint, weights)
            if checkpoint.base:
                assets[ADAPTER_OF + name] = _model_asset(checkpoint, weights)
        elif isinstance(value, PathValue):
            assets[name] = Asset("source" if point.task.param(name).has(Source) else "path", str(value.path))
        elif isinstance(value, list):
            arguments[name] = [str(item.path) if isinstance(item, PathValue) else plain(item) for item in value]
        else:
            arguments[name] = plain(value)
    return TaskCall(
        task=point.task.ref,
        arguments=arguments,
        assets=assets,
        params=plain(reveal_secrets(params)),
        cwd=os.getcwd(),
        for_torch=point.for_torch,
        launch_s=point.launch_s,
        world_size=point.world_size,
        peers=point.peers,
        secrets=collect_secrets(params),
    )


def _model_asset(checkpoint: Checkpoint, weights: bool) -> Asset:
    if checkpoint.preset:
        return Asset("preset", checkpoint.preset)
    adapter = checkpoint.base is not None
    if checkpoint.hub_id:
        return Asset("hub", checkpoint.hub_id, checkpoint.revision, weights, adapter)
    return Asset("folder", str(checkpoint.folder), None, checkpoint.has_weights and weights, adapter)
