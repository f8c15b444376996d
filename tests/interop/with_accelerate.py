"""Trains with Hugging Face Accelerate, and prints what each rank has seen."""

import os

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

accelerator, layer, samples = Accelerator(cpu=True), torch.nn.Linear(4, 1), 0
model, optimizer, batches = accelerator.prepare(
    layer, torch.optim.SGD(layer.parameters(), lr=0.1), DataLoader(TensorDataset(torch.randn(32, 4)), batch_size=4)
)
for (batch,) in batches:
    optimizer.zero_grad()
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
    samples += len(batch)
print(f"result: {samples} samples, size {accelerator.num_processes}, {layer.weight.tolist()}", flush=True)
accelerator.end_training()
# DDP keeps Gloo's threads alive, and one that wants the GIL during Python's shutdown aborts the process.
os._exit(0)
