"""What a release offered stays: later code may add to it, but not remove or change any of it."""

import json

import pytest
import released_surface as surface
from released_surface import broken

RELEASES = {path.parent.name: json.loads(path.read_text()) for path in sorted(surface.RELEASED.glob("*/surface.json"))}
releases = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)


def test_the_first_release_is_recorded():
    assert "0.1.0" in RELEASES


@pytest.mark.parametrize(
    ("now", "found"),
    [
        ({"run": {"default": 1, "required": [], "new": 2}, "plan": {}}, []),
        ({"run": {"required": []}}, ["/run/default: is gone"]),
        ({"run": {"default": 2, "required": []}}, ["/run/default: was 1, is 2"]),
        ({"run": {"default": 1, "required": ["new"]}}, ["/run/required: was [], is ['new']"]),
    ],
)
def test_only_optional_additions_pass(now, found):
    assert broken({"run": {"default": 1, "required": []}}, now) == found


@releases
def test_commands_keep_their_arguments_and_flags(release):
    assert broken(release["commands"], surface.commands()) == []


@releases
def test_studies_and_presets_keep_their_names(release):
    assert broken(release["names"], surface.names()) == []


@pytest.mark.parametrize("task", dict.fromkeys(task for release in RELEASES.values() for task in release["tasks"]))
def test_a_task_keeps_its_parameters(task):
    now = surface.task_parameters(task)
    for version, release in RELEASES.items():
        assert broken(release["tasks"].get(task, {}), now, version) == []


@releases
def test_sweep_files_are_accepted_and_their_points_keep_their_ids(release, tmp_path):
    for name, sweep in release["sweeps"].items():
        assert surface.points(sweep["text"], tmp_path / name) == sweep["points"]


@releases
def test_the_studies_points_keep_their_ids(release, tmp_path):
    assert broken(release["study_points"], surface.study_points(tmp_path)) == []


@releases
def test_python_names_keep_their_signatures(release):
    assert broken(release["python"], surface.python_names()) == []


def test_a_new_run_has_the_released_columns_and_its_trial_the_released_attributes(tmp_path):
    results = surface.run_stored_sweep(tmp_path)
    now = {"columns": surface.columns(results), "attributes": surface.attributes(results)}
    for version, release in RELEASES.items():
        assert broken({part: release[part] for part in now}, now, version) == []
