"""Parts, and their merge into tables."""

import errno
import json
import math
import os
import shutil
import tempfile
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, invoke

import orchestrator
from orchestrator.errors import InputError, RunError
from orchestrator.results import layout, parts
from orchestrator.results.combine import combine
from orchestrator.results.folder import read_folder
from orchestrator.results.store import open_store


def row(key, params=None, metrics=None, **columns):
    base = {"row_id": f"{key}-{os.urandom(4).hex()}", "trial_id": str(key), "task": "t", "status": "ok", "node": "n"}
    stored = {"@params": json.dumps(params or {}), "@metrics": json.dumps(metrics or {}), "@types": "{}"}
    return base | {"source": "measured", "device": "cpu"} | stored | columns


def stored(folder, *added, warn=pytest.fail):
    with open_store(Path(folder), {"name": "s"}, warn) as store:
        for one in added:
            store.add(one)
    return pl.read_parquet(Path(folder, "trials.parquet"))


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
metrics = st.dictionaries(st.sampled_from(["a", "b", "c", "log"]), scalars | st.lists(scalars, max_size=2), max_size=4)


def same(kept, value):
    if isinstance(kept, str) and not isinstance(value, str):
        kept = json.loads(kept)
    if isinstance(value, list):
        return len(kept) == len(value) and all(map(same, kept, value))
    if isinstance(value, float) and math.isnan(value):
        return math.isnan(kept)
    return kept == value and isinstance(kept, bool) == isinstance(value, bool)


@given(st.lists(metrics, min_size=1, max_size=5))
def test_the_merge_loses_no_value(returned):
    with tempfile.TemporaryDirectory() as folder:
        merged = stored(folder, row("failed", status="error"), *(row(n, {"n": n}, m) for n, m in enumerate(returned)))
    for kept, values in zip(merged.to_dicts()[1:], returned, strict=True):
        assert all(same(kept[name], value) for name, value in values.items())
        assert all(kept.get(name) is None for name in "abc" if name not in values)


def test_plain_readers_open_every_table(tmp_path):
    stages = [{"stage": "load", "seconds": 1.0, "allocated_bytes": 1, "peak_allocated_bytes": 2}]
    first = row(1, {"size": 1, "env": {"A": "1"}}, {"x": 1}, **{"@stages": stages, "@series": [("loss", 0, 2.5)]})
    trials = stored(tmp_path, first, row(2, {"layers": [1, 2]}, {"x": 0.5}, task="other"))
    assert trials.select("size", "layers", "env", "x").rows() == [
        (1, None, '{"A": "1"}', 1.0),
        (None, [1, 2], None, 0.5),
    ]
    assert (trials.schema["size"], trials.schema["peak_reserved_bytes"]) == (pl.Int64, pl.Int64)
    for name, count in {"trials": 2, "stages": 1, "series": 1, "fits": 0, "history": 0}.items():
        path = tmp_path / f"{name}.parquet"
        assert len(pd.read_parquet(path)) == len(pq.read_table(path)) == len(pl.read_parquet(path)) == count
        assert pq.read_metadata(path).metadata[b"vramsweep.format"] == b"1"


def test_a_point_keeps_one_row_for_each_kind_of_device_and_source(tmp_path):
    lost = row(1, status="crashed", device="cuda")  # on a card too broken to say its name
    gpus = [row(1, device="cuda", gpu_name=name, step_s=time) for name, time in (("A", 1.0), ("B", 2.0), ("A", 3.0))]
    trials = stored(tmp_path, lost, *gpus, row(1, source="predicted", device="cuda", gpu_name="A"))
    assert trials.select("gpu_name", "step_s").rows() == [("B", 2.0), ("A", 3.0), ("A", None)]
    assert orchestrator.load(tmp_path, "history")["status"].to_list() == ["crashed", "ok"]


def test_packing_keeps_every_row_even_if_it_is_cut_short(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.results.store._PACK_ROWS", 4)
    stored(tmp_path, *(row(n, {"n": n}) for n in range(3)))
    lone = {path: path.read_bytes() for path in (tmp_path / "parts").iterdir()}
    stored(tmp_path, *(row(n, {"n": n}) for n in range(3, 9)))
    assert len(list((tmp_path / "parts").iterdir())) == 3
    for path, data in lone.items():  # as if killed between writing the pack and deleting them
        path.write_bytes(data)
    assert stored(tmp_path)["trial_id"].to_list() == list("012345678")


@pytest.mark.parametrize("damage", [lambda d: b"", lambda d: d[:-9], lambda d: d.replace(b"measured", b"neasured")])
def test_a_damaged_part_is_left_out_then_set_aside(tmp_path, damage):
    stored(tmp_path, row(1), row(2))
    (part,) = (tmp_path / "parts").glob("1-*")
    part.write_bytes(damage(part.read_bytes()))
    assert "is damaged" in invoke("query", tmp_path, "select * from trials").stderr
    warnings = []
    assert stored(tmp_path, warn=warnings.append)["trial_id"].to_list() == ["2"]
    assert part.name in warnings[0] and not part.exists()


def test_tables_without_their_parts_still_open_and_are_never_overwritten(tmp_path):
    stored(tmp_path, row(1, {"size": 4}))
    shutil.rmtree(tmp_path / "parts")
    assert orchestrator.load(tmp_path)["size"].to_list() == [4]
    stored(tmp_path, row(2), warn=lambda text: None)
    assert pl.read_parquet(next(tmp_path.glob("damaged/*/trials.parquet")))["size"].to_list() == [4]


def test_a_full_disk_is_a_clear_error_that_leaves_earlier_results_whole(tmp_path, monkeypatch):
    stored(tmp_path, row(1))
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.suffix in (".arrow", ".parquet", ".tmp")}

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(RunError, match="No space left on device"), open_store(tmp_path, {}, print) as store:
        monkeypatch.setattr(os, "fsync", full)
        store.add(row(2))
    assert {p: p.read_bytes() for p in tmp_path.rglob("*") if p.suffix in (".arrow", ".parquet", ".tmp")} == before


@pytest.mark.parametrize("where", ["manifest", "part", "table"])
def test_a_newer_format_is_refused_by_name(tmp_path, where):
    trials = stored(tmp_path, row(1))
    if where == "manifest":
        (tmp_path / "sweep.json").write_text('{"format": 2}')
    elif where == "part":
        parts.write(
            tmp_path / "parts", "pack-9", parts.to_table([row(2)]).replace_schema_metadata({layout.FORMAT_KEY: "2"})
        )
    else:
        trials.write_parquet(tmp_path / "trials.parquet", metadata={layout.FORMAT_KEY: "2"})
    for use in (orchestrator.load, stored):
        with pytest.raises(InputError, match="results format 2"):
            use(tmp_path)


def test_a_folder_of_format_1_opens_whole(tmp_path):
    """The fixture is never regenerated: its tables are what its parts must always merge into."""
    shutil.copytree(DATA / "format-1", tmp_path, dirs_exist_ok=True)
    stored(tmp_path)
    newer_than_the_fixture = {"ranks", "allocations"}
    assert all(orchestrator.load(tmp_path, name).is_empty() for name in newer_than_the_fixture)
    for name in set(layout.TABLES) - newer_than_the_fixture:
        released = pl.read_parquet(DATA / "format-1" / f"{name}.parquet")
        assert len(released) and released.equals(orchestrator.load(tmp_path, name).select(released.columns))


def test_several_folders_are_queried_as_one(tmp_path):
    stored(tmp_path / "a", row(1, {"size": 1}, {"shared": "mine"}, shared=False))
    stored(tmp_path / "b", row(2, {"size": "large"}, shared=True))
    both = combine([read_folder(tmp_path / name) for name in "ab"]).trials
    assert both.select("size", "shared", "_shared").rows() == [("1", "mine", False), ("large", None, True)]


@pytest.mark.parametrize(
    ("sql", "said"),
    [
        ("selec 1", "SQL: "),
        ("select sizes from trials", "there is no column 'sizes'; did you mean 'size'?"),
        ("select * from trial", "there is no table 'trial'; did you mean 'trials'?"),
        ('select * from trials where status = "ok"', "write text in single quotes"),
    ],
)
def test_bad_sql_is_bad_input(tmp_path, sql, said):
    stored(tmp_path, row(1, {"size": 1}))
    result = invoke("query", tmp_path, sql)
    assert (result.exit_code, said in result.stderr) == (2, True), result.stderr
