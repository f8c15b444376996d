"""Ordinary DDP training, which resumes from its checkpoint. It knows nothing of its launcher."""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

checkpoint, steps = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

first = 0
if checkpoint.exists():
    first, weights, momenta = torch.load(checkpoint)
    model.load_state_dict(weights)
    optimizer.load_state_dict(momenta)

for step in range(first, steps):
    inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(step * size + rank))
    optimizer.zero_grad()
    (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
    if rank == 0:
        torch.save((step + 1, model.state_dict(), optimizer.state_dict()), f"{checkpoint}.{os.getpid()}")
        os.replace(f"{checkpoint}.{os.getpid()}", checkpoint)
    if step == first + 2:
        print(f"training from step {first} with {size} ranks, as pid {os.getpid()}", flush=True)
    time.sleep(0.04)

digest = hashlib.sha256(b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters()))
print(f"weights {digest.hexdigest()}", flush=True)
dist.destroy_process_group()
# DDP keeps Gloo's threads alive, and one that wants the GIL during Python's shutdown aborts the process.
os._exit(0)
