"""DeepSpeed's ZeRO around one of PyTorch's optimizers: zero.py STAGE"""

import sys

import deepspeed
import torch

model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(6)))
config = {
    "train_micro_batch_size_per_gpu": 512,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": int(sys.argv[1]), "reduce_bucket_size": 5e7, "allgather_bucket_size": 5e7},
}
engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
for _ in range(100):
    loss = engine(torch.randn(512, 4096, device=engine.device, dtype=torch.bfloat16)).float().square().mean()
    engine.backward(loss)
    engine.step()
    print(loss.item())
