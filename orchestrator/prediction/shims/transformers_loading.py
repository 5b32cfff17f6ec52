"""`from_pretrained` with no weights. Its loader runs as it is, on tensors that have a checkpoint's shapes only.

How a model is loaded decides which blocks its weights lie in, and so what is reserved later.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from ..allocator.ledger import MOVE_CONTEXT
from ..tracing.storage import HOST, StorageRecord, attach
from ..tracing.tracer import Tracer
from .bitsandbytes_checkpoints import saved_weight
from .patching import replace, require, when_imported, wrap

_MODULE = "transformers.modeling_utils"
_WARM_UP_ROOM = 2 * 2**30  # more than the 1.2 GiB that the warm-up leaves free


def install(tracer: Tracer, discard_times: Callable[[str], None]) -> None:
    import_own = import_module("orchestrator.tasks.own_name").import_own  # later, a script may have taken the name
    when_imported(_MODULE, partial(_patch, tracer, discard_times, import_own))


def _patch(tracer: Tracer, discard_times: Callable[[str], None], import_own: Callable[[str], ModuleType]) -> None:
    def without_hub_kernels(model: Any, use_kernels: bool, *_: Any, **__: Any) -> None:
        if use_kernels:
            tracer.warn(
                "on a GPU, transformers would fetch custom kernels for this model; it is predicted without them, "
                "as with USE_HUB_KERNELS=0"
            )

    replace(f"{_MODULE}:PreTrainedModel.set_use_kernels", without_hub_kernels)
    files = _CheckpointFiles(tracer.warn)
    wrap(f"{_MODULE}:_get_resolved_checkpoint_files", files.put_off)
    wrap(f"{_MODULE}:_get_dtype", files.choose_dtype)
    contents = _CheckpointContents(tracer.warn, discard_times, import_own)
    wrap(f"{_MODULE}:get_hf_quantizer", contents.choose_quantizer)
    wrap(f"{_MODULE}:PreTrainedModel._load_pretrained_model", contents.load, static=True)
    wrap(f"{_MODULE}:caching_allocator_warmup", partial(_warm_up, tracer))
    wrap(f"{_MODULE}:PreTrainedModel._load_pretrained_model", partial(_then_move_context, tracer), static=True)


def _warm_up(tracer: Tracer, warm_up: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """It reserves the model's size at once. It asks for the card's, which matters only where that is little more."""
    before = tracer.ledger.allocator.reserved
    with tracer.gpu.unnoticed():
        warm_up(*args, **kwargs)
    needed = before + tracer.ledger.allocator.reserved + _WARM_UP_ROOM
    tracer.gpu.ask(lambda gpu: min(gpu.total_bytes, needed))


def _then_move_context(tracer: Tracer, load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A checkpoint is copied to the GPU with no kernel, so the context moves only after the warm-up's segment is made.

    That segment is huge and has room to spare, so it matters much that the next ones lie above it.
    """
    before = tracer.ledger.allocator.reserved
    loaded = load(*args, **kwargs)
    if tracer.ledger.allocator.reserved > before:
        tracer.ledger.apply(*MOVE_CONTEXT)
    return loaded


class _CheckpointFiles:
    """No weights are downloaded. Those that are on this machine are looked at if nothing else tells their dtype."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._find: Callable[[], tuple[Any, Any]]

    def put_off(self, find: Callable[..., Any], **options: Any) -> tuple[None, None]:
        options["download_kwargs"] = {**(options.get("download_kwargs") or {}), "local_files_only": True}
        self._find = partial(find, **options)
        return None, None

    def choose_dtype(
        self, choose: Callable[..., Any], dtype: Any, files: Any, config: Any, shards: Any, state: Any, *args: Any
    ) -> Any:
        if dtype == "auto" and config.dtype is None and state is None:
            try:
                files, shards = self._find()
            except OSError:
                dtype = torch.float32
                self._warn("the model's config names no dtype and its weights are not here, so float32 is assumed")
        return choose(dtype, files, config, shards, state, *args)


class _CheckpointContents:
    """Makes up the tensors that a checkpoint holds, from its config."""

    def __init__(
        self, warn: Callable[[str], None], discard_times: Callable[[str], None], import_own: Callable[[str], ModuleType]
    ) -> None:
        self._warn, self._discard_times, self._import_own = warn, discard_times, import_own
        self._stored_scheme: str | None = None

    def choose_quantizer(
        self, choose: Callable[..., Any], config: Any, asked: Any, device_map: Any, *args: Any, **kwargs: Any
    ) -> Any:
        # The tasks know the schemes, since they build them with random weights too.
        stored = self._import_own("orchestrator.tasks.stored_schemes")
        settings = stored.settings_in(config)
        if settings and getattr(asked, "dequantize", False):
            self._warn("the checkpoint is unpacked as it loads; the memory that this takes meanwhile is left out")
            stored.forget(config)
            settings = asked = None
        self._stored_scheme = settings and settings["quant_method"]
        if self._stored_scheme in (None, "bitsandbytes"):
            return choose(config, asked, device_map, *args, **kwargs)
        quantizer = self._import_own("orchestrator.tasks.packed.quantizer").PackedQuantizer(settings)
        self._discard_times(quantizer.warning)
        return quantizer, config, device_map

    def load(self, load: Callable[..., Any], model: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
        return load(model, self._tensors(model) if state is None else state, *args, **kwargs)

    def _tensors(self, model: Any) -> dict[str, torch.Tensor]:
        """What `save_pretrained` would have written for a model that is still on the meta device."""
        shapes = {}
        for name, tensor in model.state_dict().items():
            if name not in model.all_tied_weights_keys:
                is_plain = tensor.is_floating_point() if self._stored_scheme else _is_weight(tensor)
                dtype = model.config.dtype if is_plain else tensor.dtype
                shapes[name] = torch.empty(tensor.shape, dtype=dtype, device="meta")
        if self._stored_scheme == "bitsandbytes":
            for path, layer in model.named_modules():
                shapes |= {f"{path}.{name}": each for name, each in saved_weight(layer, model.config.dtype).items()}
        saved: dict[str, torch.Tensor] = require("transformers.core_model_loading:revert_weight_conversion")(
            model, shapes
        )
        for name, shape in saved.items():
            if shape.is_meta:
                saved[name] = tensor = torch.empty(shape.shape, dtype=shape.dtype, device="meta")
                attach(tensor, StorageRecord(HOST, tensor.nbytes, 0, []))
        return saved


def _is_weight(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.dtype in (torch.int8, torch.uint8)
