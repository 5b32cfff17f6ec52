"""A hand-written DDP loop for torchrun, with a distributed sampler, accumulation and an averaged loss."""

import contextlib
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
settings = [{"width": 1024} if dist.get_rank() == 0 else None]
dist.broadcast_object_list(settings)
width = settings[0]["width"]

blocks = [nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.GELU()) for _ in range(8)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*blocks, nn.Linear(width, 10)).to(device))
optimizer = torch.optim.AdamW(model.parameters())
data = TensorDataset(torch.randn(2048, width), torch.randint(10, (2048,)))
sampler = DistributedSampler(data)
try:
    for epoch in range(100):
        sampler.set_epoch(epoch)
        for index, (x, y) in enumerate(DataLoader(data, 16, sampler=sampler)):
            with contextlib.nullcontext() if index % 2 else model.no_sync():
                loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
                loss.backward()
            if index % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                dist.all_reduce(loss := loss.detach())
                losses = [None] * dist.get_world_size()
                dist.all_gather_object(losses, loss.item())
                if dist.get_rank() == 0:
                    print(sum(losses) / len(losses))
                dist.barrier()
finally:
    dist.destroy_process_group()
