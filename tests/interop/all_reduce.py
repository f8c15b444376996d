"""An ordinary PyTorch job, which knows nothing of Musterpoint."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print(f"rank {dist.get_rank()} of {dist.get_world_size()} has sum {total.item()}\n", end="", flush=True)
dist.destroy_process_group()
