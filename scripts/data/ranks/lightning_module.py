"""Lightning, on every GPU that it finds: lightning_module.py ddp|fsdp OUT"""

import os
import sys

import lightning
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch import nn


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, 512), nn.Linear(512, 1000)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(6)))

    def training_step(self, ids):
        loss = nn.functional.cross_entropy(self.head(self.layers(self.embed(ids))).flatten(0, 1), ids.flatten())
        self.log("loss", loss, sync_dist=True, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


strategy = FSDPStrategy(auto_wrap_policy={nn.TransformerEncoderLayer}) if sys.argv[1] == "fsdp" else "ddp"
nodes = int(os.environ["WORLD_SIZE"]) // int(os.environ["LOCAL_WORLD_SIZE"])
trainer = lightning.Trainer(
    strategy=strategy, num_nodes=nodes, precision="bf16-mixed", default_root_dir=sys.argv[2], max_epochs=1
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randint(1000, (4096, 128)), 8))
