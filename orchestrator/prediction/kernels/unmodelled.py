"""Operators whose workspace cannot be estimated. Their rule ends the prediction."""

from typing import Any

from ..errors import Untraceable
from .allocations import rule

_OPERATORS_OF = {
    "cuFFT": "_fft_c2c _fft_r2c _fft_c2r",
    "cuSOLVER": """_linalg_svd _linalg_eigh _linalg_solve_ex _linalg_det _linalg_slogdet linalg_eig linalg_qr
        linalg_cholesky_ex linalg_inv_ex linalg_lu linalg_lu_factor_ex linalg_lstsq linalg_pinv linalg_matrix_exp""",
}


def _refuse(name: str, library: str) -> None:
    @rule(name)
    def refuse(*_: Any, **__: Any) -> None:
        raise Untraceable(f"{name} takes a workspace whose size only {library} knows")


for _library, _names in _OPERATORS_OF.items():
    for _name in _names.split():
        _refuse(_name, _library)
