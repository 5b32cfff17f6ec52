"""`vramsweep calibrate` short of timing any kernel, and the files that it leaves."""

import dataclasses
import json
from importlib import resources
from pathlib import Path

import pytest
from support import write

from orchestrator import InputError
from orchestrator.commands.calibrate import prepare_target
from orchestrator.executors import calibrations
from orchestrator.machine import hardware
from orchestrator.protocol.cards import CARDS

SHIPPED = resources.files("orchestrator.prediction.timing")
H100 = json.loads((SHIPPED / "h100.json").read_bytes())


@pytest.fixture(autouse=True)
def own_config(here, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(here / "config"))


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_what_calibrating_wrote_is_read_back_unchanged(card):
    text = (SHIPPED / f"{card}.json").read_text()
    write(calibrations.path_for("l4"), text)
    assert dataclasses.asdict(calibrations.read(CARDS)["l4"]) == json.loads(text)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"launch_s": 7.5}, "launch_s"),
        ({"launch_s": -1e-6}, "launch_s"),
        ({"sustained_flops": 0}, "sustained_flops"),
        ({"tables": {"stream2": {"axes": [[1, 2]]}}}, "tables.stream2.microseconds"),
        ({"tables": {"stream2": {"axes": [[1, 2, 4]], "microseconds": [1, 2]}}}, "one time for each point"),
        ({"tables": {"stream2": {"axes": [[2, 1]], "microseconds": [1, 2]}}}, "does not rise"),
    ],
)
def test_a_calibration_with_impossible_figures_is_refused(change, said):
    write(calibrations.path_for("l4"), json.dumps(H100 | change))
    with pytest.raises(InputError, match=rf"l4\.json: no calibration .*{said}"):
        calibrations.read(CARDS)


def install_fake_gpu(monkeypatch, name, total_bytes, capability):
    machine = hardware.look("")
    gpus, versions = (hardware.Gpu(name, "GPU-0", total_bytes, capability),), machine.versions | {"cuda": "12.8"}
    machine = dataclasses.replace(machine, gpus=gpus, versions=versions, driver_cuda=13)
    monkeypatch.setattr(hardware, "look", lambda: machine)


@pytest.mark.parametrize(
    ("gpu_name", "total_mib", "card_option", "timed_card", "verified_card"),
    [
        ("NVIDIA L4", 22_518, None, "l4", "l4"),
        ("NVIDIA L4", 22_518, "h100", "h100", "l4"),
        ("NVIDIA GeForce RTX 4070 Example", 11_866, None, "rtx-4070", "rtx-4070-example:11866MiB:rtx-4070"),
        ("NVIDIA Example", 24_080, None, None, "example:24080MiB:rtx-4090"),
        ("NVIDIA Example", 24_080, "l4", "l4", "example:24080MiB:l4"),
    ],
)
def test_only_the_real_gpu_is_verified(monkeypatch, gpu_name, total_mib, card_option, timed_card, verified_card):
    install_fake_gpu(monkeypatch, gpu_name, total_mib * 2**20, (8, 9))
    warnings = []
    target = prepare_target(card_option, None, warnings.append)
    assert (target.timed_card, target.verified_card) == (timed_card, verified_card)
    assert target.timings_path == (timed_card and calibrations.path_for(timed_card))
    assert any("its kernels are not timed" in warning for warning in warnings) == (timed_card is None)


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="it needs a folder that even root cannot write to")
def test_another_cards_name_and_a_place_that_cannot_be_written_are_told_before_any_timing(monkeypatch):
    install_fake_gpu(monkeypatch, "NVIDIA L4", CARDS["l4"].total_bytes, (8, 9))
    warnings = []
    with pytest.raises(InputError, match="cannot be written"):
        prepare_target("h100", Path("/proc/h100.json"), warnings.append)
    assert warnings == ["the NVIDIA L4 is the card l4; its times will be taken for those of h100"]
