"""Splits a task's settings by model, card and source. No answer and no frontier reaches across those."""

from dataclasses import replace

from ..protocol.status import Status
from .settings import HARDWARE, Family, Setting


def scopes_of(family: Family) -> list[Family]:
    """The measured ones come first. Each keeps only the keys that tell its own settings apart."""
    stated = [name for name in family.scope_keys if name not in HARDWARE]
    hardware = [name for name in family.scope_keys if name in HARDWARE]
    by_request: dict[str, list[Setting]] = {}
    for setting in sorted(family.settings, key=lambda setting: setting.predicted):
        by_request.setdefault(setting.key(stated), []).append(setting)
    return [
        _narrowed(family, settings)
        for alike in by_request.values()
        for settings in _by_hardware(alike, hardware, family.variant_keys)
    ]


def _by_hardware(settings: list[Setting], hardware: list[str], variant_keys: list[str]) -> list[list[Setting]]:
    """A point that never ran names no device. It goes with the one where its variant ran out, or else the first."""
    groups: dict[str, list[Setting]] = {}
    for setting in settings:
        if setting.own.device:
            groups.setdefault(setting.key(hardware), []).append(setting)
    if len(groups) < 2:
        return [settings]
    ran_out = {
        setting.key(variant_keys): group
        for group in groups.values()
        for setting in group
        if setting.own.status == Status.OOM
    }
    for setting in settings:
        if not setting.own.device:
            ran_out.get(setting.key(variant_keys), next(iter(groups.values()))).append(setting)
    return list(groups.values())


def _narrowed(family: Family, settings: list[Setting]) -> Family:
    example = next((setting for setting in settings if setting.own.device), settings[0])
    named = [name for name in family.scope_keys if not (example.predicted and name in HARDWARE)]
    named = [name for name in named if name != "device" or not ("gpu_name" in named and example.own.gpu_name)]
    keys = [name for name in family.keys if name not in family.scope_keys]
    return replace(family, settings=settings, keys=keys, name=example.label(named))
