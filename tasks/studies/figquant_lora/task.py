import statistics

import torch

from orchestrator import Trial

from ...models import load_model
from ...options import Dtype, ModelName, Overrides, Weights
from . import figquant


def figquant_error(
    trial: Trial,
    model: ModelName,
    weights: Weights = None,
    dtype: Dtype = "float32",
    config: Overrides = None,
    trust_remote_code: bool = False,
) -> dict[str, float | None]:
    """The squared error of FigQuant and of NF4, both in groups of 128, on every matrix of a model.

    The errors are means over the matrices, embeddings included. `series` has each matrix's, and `matrices.json` their
    names. With random weights they are null.
    """
    net, _ = load_model(
        trial, model, weights, dtype, attention="auto", config=config, trust_remote_code=trust_remote_code
    )
    matrices = {name: matrix.detach() for name, matrix in net.named_parameters() if matrix.ndim == 2}
    refined, fixed, size = [], [], 0
    with trial.stage("quantize"):
        for matrix in matrices.values():
            packed = figquant.quantize(matrix)
            size += sum(tensor.nbytes for tensor in packed)
            if weights == "pretrained":
                refined.append(_squared_error(matrix, packed))
                fixed.append(_squared_error(matrix, figquant.quantize(matrix, rounds=0)))
                trial.log("figquant_mse", refined[-1])
                trial.log("nf4_mse", fixed[-1])
    trial.save("matrices.json", list(matrices))
    return {
        "figquant_mse": statistics.fmean(refined) if refined else None,
        "nf4_mse": statistics.fmean(fixed) if fixed else None,
        "mse_reduction": 1 - sum(refined) / sum(fixed) if any(fixed) else None,
        "bytes_per_weight": size / sum(matrix.numel() for matrix in matrices.values()),
    }


def _squared_error(matrix: torch.Tensor, packed: figquant.Packed) -> float:
    return figquant.dequantize(packed, matrix.shape).sub_(matrix).square_().mean().item()
