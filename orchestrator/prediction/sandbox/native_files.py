"""Libraries that hand a file's name to native code, where no patch of Python's own calls can follow it."""

import os
import shutil
import tempfile
import urllib.parse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import Untraceable
from ..shims.patching import replace, require, when_imported, wrap, wrap_everywhere
from .python_files import PythonFiles


class _Native(NamedTuple):
    target: str
    position: int  # of the file's name among the arguments, counting `self`
    keyword: str
    mode: str | None  # "r" or "w"; None if the next argument says which


_POLARS_LAZY = ("csv", "ipc", "ndjson", "parquet")
_POLARS = (*_POLARS_LAZY, "ipc_stream", "json")
_TORCHSCRIPT = ("ScriptModule.save", "ScriptModule._save_for_mobile", "ScriptFunction.save")
_NATIVES = [
    _Native("torch.serialization:_open_zipfile_writer", 0, "name_or_buffer", "w"),
    _Native("torch._C:PyTorchFileWriter", 0, "name", "w"),
    *(_Native(f"torch._C:{name}", 1, "filename", "w") for name in _TORCHSCRIPT),
    _Native("torch.jit._serialization:load", 0, "f", "r"),
    _Native("torch.profiler.profiler:_KinetoProfile.export_chrome_trace", 1, "path", "w"),
    _Native("safetensors:serialize_file", 1, "filename", "w"),
    _Native("safetensors:safe_open", 0, "filename", "r"),
    _Native("tokenizers:Tokenizer.save", 1, "path", "w"),
    _Native("pyarrow:memory_map", 0, "path", None),
    _Native("pyarrow:create_memory_map", 0, "path", "w"),
    _Native("pyarrow:output_stream", 0, "source", "w"),
    _Native("pyarrow.ipc:RecordBatchFileWriter.__init__", 1, "sink", "w"),
    _Native("pyarrow.ipc:RecordBatchStreamWriter.__init__", 1, "sink", "w"),
    _Native("pyarrow.parquet.core:ParquetWriter.__init__", 1, "where", "w"),
    _Native("pyarrow.parquet.core:read_table", 0, "source", "r"),
    _Native("pyarrow.parquet.core:ParquetFile.__init__", 1, "source", "r"),
    _Native("pyarrow.feather:read_table", 0, "source", "r"),
    _Native("pyarrow.csv:read_csv", 0, "input_file", "r"),
    _Native("pyarrow.feather:write_feather", 1, "dest", "w"),
    _Native("pyarrow.csv:write_csv", 1, "output_file", "w"),
    *(_Native(f"polars:DataFrame.write_{kind}", 1, "file", "w") for kind in _POLARS),
    *(_Native(f"polars:LazyFrame.sink_{kind}", 1, "path", "w") for kind in _POLARS_LAZY),
    *(_Native(f"polars:read_{kind}", 0, "source", "r") for kind in _POLARS),
    *(_Native(f"polars:scan_{kind}", 0, "source", "r") for kind in _POLARS_LAZY),
    _Native("sentencepiece:SentencePieceProcessor.LoadFromFile", 1, "arg", "r"),
    _Native("h5py:File.__init__", 1, "name", None),
    _Native("cv2:imwrite", 0, "filename", "w"),
    _Native("cv2:imread", 0, "filename", "r"),
    _Native("huggingface_hub.file_download:xet_get", 0, "incomplete_path", "w"),
]


def install(files: PythonFiles) -> None:
    for native in _NATIVES:
        module, _, name = native.target.partition(":")
        patch = wrap if "." in name else wrap_everywhere
        when_imported(module, partial(patch, native.target, partial(_redirect, files, native)))
    when_imported("tokenizers", partial(_patch_tokenizers, files))
    when_imported("pyarrow", partial(_patch_arrow_files, files))
    when_imported("pyarrow.dataset", partial(wrap, "pyarrow.dataset:write_dataset", partial(_write_dataset, files)))
    when_imported("sqlite3", partial(wrap_everywhere, "sqlite3:connect", partial(_connect, files)))
    wrap("torch:UntypedStorage.from_file", partial(_map_file, files), static=True)


def _redirect(files: PythonFiles, native: _Native, call: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    mode = native.mode or options.get("mode") or next(iter(args[native.position + 1 :]), "r")

    def backing(path: Any) -> Any:
        if not isinstance(path, str | os.PathLike) or "://" in (name := os.fsdecode(path).removeprefix("file://")):
            return path
        name = os.path.expanduser(name)
        if mode in ("r", "rb"):
            real = files.to_read(name)
        else:
            if os.path.isdir(name):
                _refuse_tree(files, name)
            real = files.to_write(name, keep=mode not in ("w", "wb"))
        return Path(real) if isinstance(path, Path) else real

    if native.keyword in options:
        options[native.keyword] = backing(options[native.keyword])
    return call(*(backing(arg) if index == native.position else arg for index, arg in enumerate(args)), **options)


def _map_file(
    files: PythonFiles, call: Callable[..., Any], filename: Any, shared: bool = False, nbytes: int = 0
) -> Any:
    return call(files.to_write(filename, keep=True) if shared else files.to_read(filename), shared, nbytes)


def _connect(files: PythonFiles, connect: Callable[..., Any], database: Any, *args: Any, **options: Any) -> Any:
    path, scheme, query = os.fsdecode(database), "", ""
    if options.get("uri") and path.startswith("file:"):
        parts = urllib.parse.urlsplit(path)
        path, scheme, query = urllib.parse.unquote(parts.path), "file:", f"?{parts.query}"
    if path in ("", ":memory:") or "mode=memory" in query:
        return connect(database, *args, **options)
    for journal in filter(os.path.exists, (f"{path}-wal", f"{path}-shm", f"{path}-journal")):
        files.to_write(journal, keep=True)  # SQLite finds these beside the database by itself
    return connect(scheme + files.to_write(path, keep=True) + query, *args, **options)


def _patch_arrow_files(files: PythonFiles) -> None:
    plain = require("pyarrow:OSFile")

    def new(cls: type, path: Any, *args: Any, **options: Any) -> Any:  # this is where the file is opened
        return _redirect(files, _Native("", 1, "path", None), plain.__new__, cls, path, *args, **options)

    replace("pyarrow:OSFile", type("OSFile", (plain,), {"__new__": new}))


def _write_dataset(files: PythonFiles, write: Callable[..., None], data: Any, base_dir: Any, **options: Any) -> None:
    _refuse_tree(files, base_dir)
    write(data, base_dir, **options)


def _refuse_tree(files: PythonFiles, folder: Any) -> None:
    """For native code that makes and deletes files of its own choice in a folder."""
    if not files.find(folder).exempt:
        raise Untraceable(f"a library would write a partitioned dataset to {folder}, which cannot be undone")


def _patch_tokenizers(files: PythonFiles) -> None:
    wrap("tokenizers:Tokenizer.from_file", lambda load, path: load(files.to_read(path)), static=True)
    wrap("tokenizers.models:Model.save", _save_vocabulary)


def _save_vocabulary(save: Callable[..., list[str]], model: Any, folder: str, *args: Any, **options: Any) -> list[str]:
    """It chooses its files' names itself."""
    with tempfile.TemporaryDirectory() as temporary:
        written = save(model, temporary, *args, **options)
        return [shutil.copyfile(file, os.path.join(folder, os.path.basename(file))) for file in written]
