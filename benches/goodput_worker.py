"""Trains with DDP and checkpoints for as many steps as its argument says. See `goodput.py`."""

import hashlib
import os
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # The optimizer would import it anyway. Up here, it can be preloaded.
import torch.distributed as dist

# Stands for the GPU's part of a step, during which the host is idle.
STEP_SECONDS = 0.1
CHECKPOINT_STEPS = 20
# A short one is how a launcher that does not watch for hangs gets past them.
COLLECTIVE_TIMEOUT = timedelta(seconds=int(os.environ.get("COLLECTIVE_TIMEOUT", 1800)))
STORAGE = Path("storage")
HOST = socket.gethostname()


def note(event: str, value: object) -> None:
    with open("events", "a") as events:
        events.write(f"{time.time()} {HOST} {os.environ['RANK']} {event} {value}\n")


def commit_faults() -> None:
    if Path(f"{HOST}.bad").exists():
        raise RuntimeError("this host computes nonsense")
    for fault in Path().glob(f"{HOST}.once.*"):
        fault.unlink()
        if fault.suffix == ".hang":
            time.sleep(1000)
        os.abort()


def main() -> None:
    note("start", "-")
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    dist.barrier()
    group = dist.new_group(timeout=COLLECTIVE_TIMEOUT)
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    optimizer, first = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9), 0
    if "checkpoint" in os.listdir(STORAGE):
        weights, state, first = torch.load(STORAGE / "checkpoint")
        network.load_state_dict(weights)
        optimizer.load_state_dict(state)
    # Otherwise DDP sorts its buckets anew after a first step, and sums in another order.
    model = torch.nn.parallel.DistributedDataParallel(network, process_group=group, find_unused_parameters=True)
    for step in range(first + 1, int(sys.argv[1]) + 1):
        commit_faults()
        inputs = torch.randn(16, 32, generator=torch.Generator().manual_seed(100 * step + dist.get_rank()))
        time.sleep(STEP_SECONDS)
        optimizer.zero_grad()
        (model(inputs) - inputs.sum(1, keepdim=True).sin()).square().mean().backward()
        optimizer.step()
        if step % CHECKPOINT_STEPS == 0 and dist.get_rank() == 0:
            torch.save([network.state_dict(), optimizer.state_dict(), step], STORAGE / "draft")
            (STORAGE / "draft").rename(STORAGE / "checkpoint")
        note("step", step)
        print(f"step {step}")
    note("weights", hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in network.parameters())).hexdigest())
    dist.destroy_process_group()
    sys.stdout.flush()
    # DDP keeps Gloo's threads alive, and one that wants the GIL during Python's shutdown aborts the process.
    os._exit(0)


main()
