"""Trains with DDP, while one rank commits the fault in its arguments: KIND VARIANT RANK STEP SEED."""

import ctypes
import importlib
import os
import random
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

kind, variant, culprit, at = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
is_culprit = int(os.environ["RANK"]) == culprit
dice = random.Random(f"{sys.argv[5]} {os.environ['RANK']}")

# There is no GPU here, so these are written from the formats in PyTorch's source.
WATCHDOG = (
    """terminate called after throwing an instance of 'c10::DistBackendError'
  what():  [PG ID 0 PG GUID 0(default_pg) Rank 2] Process group watchdog thread terminated with exception: {}
Exception raised from run at ProcessGroupNCCL.cpp:2100 (most recent call first):
"""
    + 12 * "frame #0: <unknown function> + 0x1d2 (0x7f00 in libtorch_cuda.so)\n"
)
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n{}\n'
BYSTANDER_ENDINGS = [
    WATCHDOG.format("[Rank 2] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=41, OpType=ALLREDUCE)"),
    WATCHDOG.format("NCCL error: remote process exited or there was a network error, NCCL version 2.27.3"),
    TRACEBACK.format("RuntimeError: Work timed out during finalize"),
    TRACEBACK.format("OSError: [Errno 5] Input/output error")
    + "skipped\nstep 3\nstep 4\n"
    + WATCHDOG.format("NCCL operation timed out"),
]
DEVICE_ENDINGS = {
    "ecc": WATCHDOG.format("CUDA error: uncorrectable ECC error encountered"),
    "illegal-access": WATCHDOG.format("CUDA error: an illegal memory access was encountered"),
    "out-of-memory": TRACEBACK.format("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"),
}


def talk_until(done: threading.Event) -> None:
    while not done.wait(0.3):
        print("importing", flush=True)


# The import takes longer than the campaign wants to wait for a hang.
imported = threading.Event()
threading.Thread(target=talk_until, args=[imported], daemon=True).start()
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.distributed.elastic.multiprocessing.errors import record  # noqa: E402


def commit_fault() -> None:
    match variant:
        case "plain" | "recorded" | "alone" | "everywhere":
            raise ValueError("the injected fault")
        case "SIGSEGV":
            ctypes.string_at(0)
        case "SIGKILL" | "SIGABRT" | "SIGTERM" | "SIGSTOP":
            os.kill(os.getpid(), getattr(signal, variant))
        case "code-0" | "code-3":
            sys.exit(int(variant[-1]))
        case "abrupt":
            os._exit(0)
        case "oom-kill":
            for name in ("memory.events", "memory/memory.oom_control"):
                Path("/sys/fs/cgroup", name).write_text("oom_kill 6\n")
            os.kill(os.getpid(), signal.SIGKILL)
        case "sleep" | "item" | "never-joins":
            time.sleep(1000)
        case "lock":
            threading.Event().wait()
        case "loop":
            while True:
                pass


def end_as_on_a_gpu() -> NoReturn:
    """The culprit is usually the last to end."""
    time.sleep(dice.uniform(0, 1.2 if is_culprit else 0.4))
    os.write(2, (DEVICE_ENDINGS[variant] if is_culprit else dice.choice(BYSTANDER_ENDINGS)).encode())
    os.abort()


def save_checkpoint() -> None:
    def refuse(*_: object) -> NoReturn:
        raise OSError(28, "No space left on device")

    checkpoint = importlib.import_module("torch.distributed.checkpoint")
    writer = checkpoint.FileSystemWriter("checkpoint")
    if is_culprit:
        writer.write_data = refuse
    checkpoint.save({"weights": torch.ones(4)}, storage_writer=writer)


def take_part_in_fault() -> None:
    match kind:
        case "device":
            end_as_on_a_gpu()
        case "checkpoint":
            save_checkpoint()
        case "alike" if variant == "key":
            print(dict[str, int]()["labels"])
        case "alike":
            torch.ones(2, 3) @ torch.ones(int(os.environ["RANK"]) + 4, 1)
        case _ if is_culprit:
            commit_fault()
        case _ if variant == "item":
            # A GPU's ranks wait in a line of their own, and not within PyTorch.
            dist.all_reduce(torch.ones(1), async_op=True).wait()


def use_our_package() -> None:
    imported.set()
    if is_culprit and variant != "leaves":
        commit_fault()
    with importlib.import_module("musterpoint").join("all", timeout=3) as group:
        for step in range(at if is_culprit else 20):
            time.sleep(dice.uniform(0, 0.05))
            group.barrier()
            print(f"step {step}", flush=True)
    time.sleep(dice.uniform(0, 1))


def train() -> None:
    # Only some of the faults go with DDP, which keeps the process group alive past its destruction.
    model: torch.nn.Module = torch.nn.Linear(8, 1)
    if kind != "clean-up":
        model = torch.nn.parallel.DistributedDataParallel(model)
    if kind == "checkpoint":
        importlib.import_module("torch.distributed.checkpoint")
    imported.set()
    for step in range(20):
        time.sleep(dice.uniform(0, 0.05))
        if step == at:
            take_part_in_fault()
        loss = model(torch.ones(8)).sum()
        loss.backward()
        dist.all_reduce(loss.detach())
        print(f"step {step}", flush=True)


def main() -> None:
    if kind == "package":
        return use_our_package()
    if kind == "absence":
        imported.set()
        if is_culprit:
            commit_fault()
    dist.init_process_group("gloo", timeout=timedelta(seconds=20))
    try:
        train()
    finally:
        if kind == "clean-up" and (is_culprit or variant == "everywhere"):
            dist.destroy_process_group()
            time.sleep(0.2 * (1 + at))


(record(main) if variant == "recorded" else main)()
