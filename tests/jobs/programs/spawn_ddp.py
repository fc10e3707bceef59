import os
import queue

import phase
import torch
import torch.distributed as dist


def train(rank, size):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{os.environ['PORT']}", rank=rank, world_size=size)
    for step in range(8):
        if (rank, step) == (2, 5):
            if phase.IS_HUNG:
                queue.Queue().get()  # CULPRIT
            phase.compute()
        dist.all_reduce(torch.ones(8))
        print("step", step, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, args=(3,), nprocs=3)
