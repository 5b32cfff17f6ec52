"""A small character-level GPT, trained on the text beside this file. It knows nothing of vramsweep."""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--block", type=int, default=32)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--iterations", type=int, default=1_000_000)
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()
device = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.think = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.attend(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.think(x)


class Gpt(nn.Module):
    def __init__(self, block: int, width: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Parameter(torch.zeros(block, width))
        self.layers = nn.Sequential(Block(width), Block(width), nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.layers(self.tokens(ids) + self.positions)


text = torch.tensor(list(Path("text.txt").read_bytes()), device=device)
model = Gpt(args.block, args.width).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
args.out.mkdir(exist_ok=True)

for iteration in range(args.iterations):
    windows = text[(torch.randint(len(text), (args.batch, 1)) + torch.arange(args.block + 1)) % len(text)]
    loss = functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if iteration % 100 == 0:
        print(f"iteration {iteration}: loss {loss.item():.3f}")
        torch.save(model.state_dict(), args.out / "model.pt")
