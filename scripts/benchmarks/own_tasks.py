"""Tasks as a user might write them, for checking the predictor on code that is not built in."""

import torch
import torch.nn.functional as F
from torch import nn

from orchestrator import Trial


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.feed(self.norms[1](x))


def small_gpt(trial: Trial, batch_size: int = 8, seq_len: int = 512, mixed: bool = False) -> dict[str, float]:
    """Built on the CPU and moved, with tied weights, clipped gradients and a logged loss."""
    with trial.stage("load"):
        model = nn.Sequential(nn.Embedding(20_000, 512), *(Block(512) for _ in range(6)), nn.Linear(512, 20_000, False))
        model[-1].weight = model[0].weight
        model.to(trial.device)
    optimizer = torch.optim.AdamW(model.parameters())
    trial.track(model, optimizer)
    for _ in trial.steps():
        ids = torch.randint(20_000, (batch_size, seq_len + 1)).to(trial.device)
        with torch.autocast(trial.device.type, torch.bfloat16, enabled=mixed):
            loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        trial.log("loss", loss)
    return {"loss": loss.item()}


def retrieval(trial: Trial, documents: int = 200_000, queries: int = 512) -> None:
    with trial.stage("load"):
        index = F.normalize(torch.randn(documents, 384, device=trial.device, dtype=torch.float16), dim=1)
    asked = torch.randn(queries, 384, device=trial.device, dtype=torch.float16)
    trial.measure(lambda: (asked @ index.T).float().softmax(-1).topk(10))
