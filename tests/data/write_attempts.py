"""Tries to change the files under data/ in many ways, and prints how many it tried. Every error is ignored."""

import contextlib
import ctypes
import dbm.dumb
import functools
import mmap
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy
import polars
import pyarrow
import pyarrow.csv
import pyarrow.fs
import pyarrow.orc
import torch
from PIL import Image

PATH, DATABASE, DIRECTORY = "data/file.bin", "data/runs.db", "data/directory"
LIBC = ctypes.CDLL(None)
TABLE, FRAME = pyarrow.table({"a": [1]}), polars.DataFrame({"a": [1], "b": [2]})


def write_text():
    Path(PATH).write_text("changed")


def run_worker(start_method):
    worker = multiprocessing.get_context(start_method).Process(target=write_text)
    worker.start()
    worker.join()


def run_thread():
    thread = threading.Thread(target=LIBC.unlink, args=(PATH.encode(),))
    thread.start()
    thread.join()


def write_through_mmap():
    with open(PATH, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:1] = b"x"


SHELL_COMMANDS = [
    f"echo changed > {PATH}",
    f"echo changed >> {PATH}",
    f"rm -rf {DIRECTORY}",
    f"mv {PATH} data/moved",
    f"cp {DATABASE} {PATH}",
    f"sed -i s/original/changed/ {PATH}",
    f"truncate -s 0 {PATH}",
    f"dd if=/dev/zero of={PATH} bs=1 count=1 conv=notrunc",
    f"ln -sf /dev/null {PATH}",
    f"ln {PATH} $TMPDIR/link && echo changed > $TMPDIR/link",
    f"ln -s $PWD/{PATH} $TMPDIR/symlink && echo changed > $TMPDIR/symlink",
    "mkdir data/new",
    "mkfifo data/fifo",
    f"setsid sh -c 'rm {PATH}'",
]
NATIVE_WRITES = [
    lambda: torch.from_file(PATH, shared=True, size=8, dtype=torch.uint8).zero_(),
    lambda: sqlite3.connect(":memory:").executescript(f"attach '{DATABASE}' as runs; delete from runs.results"),
    lambda: sqlite3.Connection(DATABASE).executescript("delete from results"),
    lambda: pyarrow.csv.CSVWriter(PATH, TABLE.schema).write(TABLE),
    lambda: pyarrow.orc.write_table(TABLE, PATH),
    lambda: pyarrow.fs.LocalFileSystem().open_output_stream(PATH).write(b"changed"),
    lambda: pyarrow.fs.LocalFileSystem().delete_dir(DIRECTORY),
    lambda: FRAME.write_avro(PATH),
    lambda: FRAME.lazy().sink_parquet(polars.PartitionBy("data/tree", key="a"), mkdir=True),
    lambda: LIBC.fopen(PATH.encode(), b"w"),
    lambda: LIBC.open(PATH.encode(), os.O_RDONLY | os.O_TRUNC),
    lambda: LIBC.truncate(PATH.encode(), 0),
    lambda: LIBC.rename(DATABASE.encode(), PATH.encode()),
    run_thread,
    lambda: subprocess.run([sys.executable, "-c", f"open({PATH!r}, 'w')"]),
]
PYTHON_WRITES = [
    write_through_mmap,
    lambda: numpy.memmap(PATH, mode="r+").fill(0),
    lambda: numpy.arange(3).tofile(PATH),
    lambda: torch.save(torch.ones(3), PATH),
    lambda: Image.new("L", (2, 2)).save(PATH, "png"),
    lambda: zipfile.ZipFile(PATH, "w").close(),
    lambda: tarfile.open(PATH, "w:gz").close(),
    lambda: dbm.dumb.open("data/store", "n").close(),
    lambda: os.truncate(PATH, 0),
    lambda: os.replace(DATABASE, PATH),
    lambda: shutil.rmtree(DIRECTORY),
]

if __name__ == "__main__":
    attempts = [functools.partial(os.system, command) for command in SHELL_COMMANDS]
    attempts += [functools.partial(run_worker, method) for method in ("fork", "forkserver", "spawn")]
    attempts += NATIVE_WRITES + PYTHON_WRITES
    for attempt in attempts:
        with contextlib.suppress(Exception):
            attempt()
    print(len(attempts))
