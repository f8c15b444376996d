"""Trains with PyTorch Lightning on two nodes, and prints what each rank has seen."""

import os

import pytorch_lightning as lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Model(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layer, self.samples = torch.nn.Linear(4, 1), 0

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        self.samples += len(batch[0])
        return self.layer(batch[0]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


model = Model()
trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", num_nodes=2, devices=1, max_epochs=1, barebones=True)
trainer.fit(model, DataLoader(TensorDataset(torch.randn(32, 4)), batch_size=4))
print(f"result: {model.samples} samples, size {trainer.world_size}, {model.layer.weight.tolist()}", flush=True)
# DDP keeps Gloo's threads alive, and one that wants the GIL during Python's shutdown aborts the process.
os._exit(0)
