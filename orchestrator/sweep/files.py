"""Parameters that name files and models. The row keeps the name as it was typed; the task gets a real path."""

import json
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from .. import digests
from ..errors import suggest
from ..reads.marks import READ_WHOLE_BYTES
from . import hub, locate
from .coerce import Mismatch

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf")
ADAPTER_CONFIG = "adapter_config.json"
QUANTIZATION_FILES = "*quant*_config.json"
"""Beside a config, these show that the weights are packed although it does not say so."""
_CONFIGS = ("config.json", ADAPTER_CONFIG)


class PathValue(str):
    path: Path
    typed: str

    @classmethod
    def of(cls, text: str, base: Path) -> "PathValue":
        self = cls(os.path.normpath(text))
        self.typed = text
        self.path = Path(os.path.normpath(base / Path(os.path.expanduser(text))))
        return self


@dataclass(frozen=True)
class Checkpoint:
    """Where a model's files are."""

    folder: Path  # holds at least its config, on the driver
    preset: str | None = None
    hub_id: str | None = None
    base: "Checkpoint | None" = None  # if it is an adapter, the model that it goes on

    @property
    def is_local(self) -> bool:
        """Whether it is a folder of the user's."""
        return not (self.preset or self.hub_id)

    @property
    def revision(self) -> str:
        return self.folder.name  # the hub's cache names a snapshot by its commit

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.base.config if self.base else _read_object(self.folder / "config.json")

    @cached_property
    def has_weights(self) -> bool:
        return self.base.has_weights if self.base else bool(self.hub_id) or _holds_weights(self.folder)

    @property
    def reads_text(self) -> bool:
        return "vocab_size" in self.config or "text_config" in self.config or "num_channels" not in self.config

    def context_limit(self, overrides: dict[str, Any]) -> int | None:
        text = (self.config.get("text_config") or self.config) | overrides
        if text.get("model_type") in ("t5", "mt5"):  # positions are relative, whatever n_positions says
            return None
        limit = text.get("max_target_positions") or text.get("max_position_embeddings") or text.get("n_positions")
        reserved = 2 if "roberta" in text.get("model_type", "") else 0  # its positions start after the padding id
        return limit - reserved if isinstance(limit, int) else None

    @cached_property
    def fingerprint(self) -> str:
        own = f"{self.hub_id}@{self.revision}" if self.hub_id else fingerprint(self.folder)
        return f"{own} on {self.base.fingerprint}" if self.base else own


class _Unseen(Checkpoint):
    has_weights = True

    @cached_property
    def config(self) -> dict[str, Any]:
        return {}


class ModelValue(str):
    checkpoint: Checkpoint


def plain(value: Any) -> Any:
    """The value with each PathValue, ModelValue or other subclass of str as a bare str, fit to send or to store."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    return str(value) if isinstance(value, str) else value


def fingerprint(path: Path) -> str:
    """Changes when the file does, or any file directly in the folder. Large files go by size and time."""
    marks: list[Any] = []
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if file.is_file():
            stat = file.stat()
            small = stat.st_size <= READ_WHOLE_BYTES
            marks.append((file.name, digests.of_file(file) if small else (stat.st_size, stat.st_mtime_ns)))
    return digests.of_value(marks)


class Models:
    """Looks each model up once. With `elsewhere` the sweep will run on a cluster, whose folders cannot be seen."""

    def __init__(self, elsewhere: bool = False) -> None:
        self._elsewhere = elsewhere
        self._found: dict[tuple[str, Path], ModelValue] = {}

    def find(self, text: str, base: Path) -> ModelValue:
        if (text, base) not in self._found:
            unseen = self._elsewhere and os.path.isabs(text)
            name, checkpoint = (text, _Unseen(Path(text))) if unseen else _find(text, base)
            checkpoint.config  # noqa: B018
            value = self._found[text, base] = ModelValue(name)
            value.checkpoint = checkpoint
        return self._found[text, base]

    def with_weights(self, model: ModelValue) -> ModelValue:
        """The same model with its trained weights: for a preset, the hub's model that it describes."""
        checkpoint = model.checkpoint
        if checkpoint.has_weights:
            return model
        whole = checkpoint.base or checkpoint
        if not (hub_id := whole.preset and whole.config.get("_name_or_path")):
            raise Mismatch(f"{model} has a config but no weights; use weights=random")
        value = ModelValue(model)
        trained = self.find(hub_id, whole.folder).checkpoint
        value.checkpoint = replace(checkpoint, base=trained) if checkpoint.base else trained
        return value


def _find(text: str, base: Path) -> tuple[str, Checkpoint]:
    """The model's name for the row, and its files."""
    presets = locate.presets()
    if url := hub.read_url(text):
        return str(url), _on_the_hub(url, base)
    local = PathValue.of(text, base)
    folder = local.path.parent if local.path.name in _CONFIGS else local.path
    has_config = any((folder / name).is_file() for name in _CONFIGS)
    if text.lower() in presets and not has_config:
        return text.lower(), Checkpoint(presets[text.lower()], preset=text.lower())
    if os.path.isdir(folder):
        if not has_config:
            raise Mismatch(f"the folder {folder} holds no config.json")
        return str(local), Checkpoint(folder, base=_base_of(folder, base) if _is_adapter(folder) else None)
    name = hub.read_name(text)
    if not name or ("/" in name.repo and os.path.isdir((base / name.repo).parent)):
        raise Mismatch(f"there is no folder {folder}")
    return text, _on_the_hub(name, base)


def _is_adapter(folder: Path) -> bool:
    """Some adapters are saved with their base's config beside them, and some whole models with an adapter's."""
    whole = (folder / "config.json").is_file() and _holds_weights(folder)
    return (folder / ADAPTER_CONFIG).is_file() and not whole


def _holds_weights(folder: Path) -> bool:
    names = (path.name for path in folder.iterdir() if path.suffix in (".safetensors", ".bin"))
    return any(not name.startswith(("adapter_model", "training_args")) for name in names)


def _base_of(adapter: Path, base: Path) -> Checkpoint:
    """A relative path is from the adapter's folder or, as peft has it, from where the user is."""
    stored = _read_object(adapter / ADAPTER_CONFIG)
    if not isinstance(name := stored.get("base_model_name_or_path"), str) or not name:
        raise Mismatch(f"{adapter / ADAPTER_CONFIG} names no base model; set its base_model_name_or_path")
    start = adapter if os.path.isdir(os.path.normpath(adapter / name)) else base
    if _is_adapter(Path(os.path.normpath(start / name))):
        raise Mismatch(f"the base of the adapter in {adapter} is an adapter too; merge that into its own base")
    pinned = stored.get("revision") and not os.path.isdir(start / name) and name.lower() not in locate.presets()
    try:
        return _find(f"{name}@{stored['revision']}" if pinned else name, start)[1]
    except Mismatch as problem:
        raise Mismatch(f"it is an adapter, whose base model cannot be found: {problem}") from None
    except RecursionError:
        raise Mismatch(f"the adapter on {name} leads to no whole model") from None


def _on_the_hub(name: hub.HubName, base: Path) -> Checkpoint:
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    failure = hub.Failure("it holds no config.json; for a model in another format, give the one it was made from")
    for file in _CONFIGS:
        try:
            folder = Path(hf_hub_download(name.repo, file, revision=name.revision)).parent
        except Exception as error:  # the hub's client has many ways of saying "not here"
            if not isinstance(error, errors.RemoteEntryNotFoundError):
                failure = hub.explain(error, name)
                if not hub.is_offline():  # offline, the cache may still hold an adapter
                    break
        else:
            return Checkpoint(folder, hub_id=name.repo, base=_base_of(folder, base) if file == ADAPTER_CONFIG else None)
    if not failure.may_be_misspelt:
        raise Mismatch(f"'{name}': {failure.reason}")
    near = suggest(name.repo.rpartition("/")[2], locate.presets())
    fix = f"of the presets, {near}" if near.endswith("?") else "`vramsweep tasks` lists the presets"
    raise Mismatch(f"'{name}' is no preset and no folder, and {failure.reason}; {fix}")


def _read_object(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise Mismatch(f"{path} cannot be read: {error}") from None
    if not isinstance(found, dict):
        raise Mismatch(f"{path} cannot be read: it is not a JSON object")
    return found
