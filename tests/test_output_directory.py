"""Writing results never replaces or deletes a file that vramsweep did not write."""

import io
import json
import shutil
import tarfile

import polars as pl
import pytest
from folders import folder_of, trial
from support import DATA

import orchestrator
from orchestrator.commands.cluster import add_fetched
from orchestrator.errors import InputError, RunError
from orchestrator.results import layout
from orchestrator.results.store import amend_manifest, open_store

FIXED_NAMES = ["sweep.json", "outdated.json", ".lock", *(f"{name}.parquet" for name in layout.TABLES)]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pl.DataFrame({"row_id": ["user data"]}).write_parquet(path)
    else:
        path.write_text('{"task": "train", "name": "user data"}')


def add_trial(directory, size=1):
    with open_store(directory, {"name": "s"}, print) as store:
        store.add(trial({"size": size}), log=b"log")


@pytest.mark.parametrize("has_results", [False, True])
@pytest.mark.parametrize("name", [*FIXED_NAMES, "searches", "logs"])
def test_a_conflicting_file_is_refused_and_nothing_changes(tmp_path, name, has_results):
    (tmp_path / "parts").mkdir()
    if has_results:
        folder_of(tmp_path, [trial({"size": 2})])
    write_user_file(tmp_path / name)
    expected = read_files(tmp_path)
    with pytest.raises(InputError, match=f"{name} was not written by vramsweep"):
        add_trial(tmp_path)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("name", ["sweep.json", "series.parquet", ".lock"])
def test_a_dangling_symlink_is_refused(tmp_path, name):
    (tmp_path / name).symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match="was not written by vramsweep"):
        add_trial(tmp_path)


def test_other_files_are_kept_and_only_own_temporary_files_are_deleted(tmp_path):
    for name in (".notes.tmp", ".sweep.json.tmp", "parts/.a.tmp", "parts/data.arrow", "parts/data.20240101.arrow"):
        write_user_file(tmp_path / name)
    expected = read_files(tmp_path)
    (leftover := tmp_path / f"parts/.vramsweep-{'0' * 32}.tmp").touch()
    add_trial(tmp_path)
    assert expected.items() <= read_files(tmp_path).items()
    assert not leftover.exists()


@pytest.mark.parametrize("name", ["series.parquet", "sweep.json"])
def test_a_file_that_appears_during_the_run_is_kept(tmp_path, name):
    with pytest.raises(RunError, match="Finished trials are kept"), open_store(tmp_path, {}, print) as store:
        store.add(trial({"size": 1}))
        write_user_file(tmp_path / name)
        expected = (tmp_path / name).read_bytes()
    assert (tmp_path / name).read_bytes() == expected


def test_a_plan_is_not_recorded_in_a_user_file(tmp_path):
    write_user_file(tmp_path / "sweep.json")
    with pytest.raises(InputError, match="was not written by vramsweep"):
        amend_manifest(tmp_path, {layout.PLANS: {}})


def test_fetching_copies_only_results(tmp_path):
    remote, local = tmp_path / "remote", tmp_path / "local"
    add_trial(remote)
    for directory in (remote, local):
        (directory / "logs").mkdir(parents=True, exist_ok=True)
        (directory / "logs/train.log").write_text(directory.name)
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        tar.add(remote, ".")
    (log_name,) = add_fetched(archive.getvalue(), local).trials["log"]
    assert ((local / log_name).read_text(), (local / "logs/train.log").read_text()) == ("log", "local")


@pytest.mark.parametrize("source", ["format-1", "released/0.1.0/results", "measured-on-h200"])
def test_results_of_earlier_releases_accept_new_trials(tmp_path, source):
    shutil.copytree(DATA / source, tmp_path, dirs_exist_ok=True)
    row_count = len(orchestrator.load(tmp_path))
    add_trial(tmp_path)
    assert len(orchestrator.load(tmp_path)) == row_count + 1


@pytest.mark.parametrize("byte_count", [0, 20])
def test_truncated_results_are_rebuilt(tmp_path, byte_count):
    add_trial(tmp_path)
    for path in (tmp_path / "sweep.json", tmp_path / "trials.parquet"):
        path.write_bytes(path.read_bytes()[:byte_count])
    add_trial(tmp_path, size=2)
    assert pl.read_parquet(tmp_path / "trials.parquet")["size"].to_list() == [1, 2]
    assert [path.stat().st_size for path in tmp_path.glob("damaged/trials.parquet.*")] == [byte_count]


def test_a_reformatted_manifest_is_recognised(tmp_path):
    shutil.copytree(DATA / "format-1", tmp_path, dirs_exist_ok=True)
    manifest_path = tmp_path / "sweep.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()), sort_keys=True))
    add_trial(tmp_path, size=77)
    assert 77 in orchestrator.load(tmp_path)["size"]


def test_a_deleted_output_directory_is_reported(tmp_path):
    directory = tmp_path / "out"
    with pytest.raises(RunError, match="out was deleted or moved"), open_store(directory, {}, print) as store:
        shutil.rmtree(directory)
        store.add(trial({"size": 1}), log=b"log")
    assert not directory.exists()
