"""A PyTorch job in which one rank goes its own way. Try: iostall run -t 10s -- torchrun --nproc-per-node 4 hang.py"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
evaluators = dist.new_group()
for step in range(100):
    if step == 3 and dist.get_rank() == 1:
        dist.barrier(evaluators)
    dist.all_reduce(torch.ones(1))
    if dist.get_rank() == 0:
        print("step", step)
