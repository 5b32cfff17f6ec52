"""Stores the verifications of `vramsweep calibrate`: one file for each card and torch release."""

from pathlib import Path

import pydantic

from .. import code_version
from ..errors import InputError
from ..protocol.verification import Verification
from ..results.layout import write_atomically
from . import calibrations

_ADAPTER = pydantic.TypeAdapter(Verification)


def get_path(card: str, torch_release: str) -> Path:
    return calibrations.path_for(f"{card.replace(':', '_')}.torch-{torch_release}")


def write_verification(verification: Verification) -> Path:
    path = get_path(verification.card, verification.torch_release)
    write_atomically(path, _ADAPTER.dump_json(verification, indent=1))
    return path


def read_verification(card: str, torch_release: str) -> Verification | None:
    """None if there is no file, or if it was written by other vramsweep code, whose predictions may differ."""
    verification = calibrations.read_file(path := get_path(card, torch_release), _ADAPTER, "verification")
    if verification is None:
        return None
    if (verification.card, verification.torch_release) != (card, torch_release):
        raise InputError(
            f"{path}: it verifies card={verification.card} with torch {verification.torch_release}, "
            "which does not match its file name; delete it, or run `vramsweep calibrate`"
        )
    return verification if verification.code_digest == code_version.digest(predicted=True) else None
