"""FSDP2 by hand, built on the meta device, with clipping and a sharded checkpoint: torchrun_fsdp.py MODEL OUT"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoints
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = dist.device_mesh.init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(sys.argv[1]), dtype=torch.float32)
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
model.to_empty(device=device)
with torch.no_grad():
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.uniform_(-0.02, 0.02)

optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for step in range(100):
    ids = torch.randint(200, (2, 256), device=device)
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(f"{loss.item():.3f} {norm.full_tensor().item():.3f}")
    if step == 1:
        checkpoints.save(model.state_dict(), checkpoint_id=sys.argv[2])
