"""Silent jobs for a real NVIDIA GPU. `torchrun loads.py NAME` prints "ready", and then runs that load for ever.

Each has a live NCCL communicator, as a training run has, so that a GPU which only looks hung gets its job killed.
"""

import os
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

Step = Callable[[], object]
LOADS: dict[str, Callable[[], Step]] = {}

KERNELS = """
extern "C" __global__ void wait(volatile int *flag) { while (*flag == 0) {} }
extern "C" __global__ void integrate(volatile int *flag) {
    double x = threadIdx.x, v = 1;
    while (*flag == 0)
        for (int step = 0; step < 1000000; step++) { v -= x * 1e-3; x += v * 1e-3; }
    *flag = x;
}
extern "C" __global__ void search(volatile int *flag) {
    unsigned long long state = blockIdx.x * 1024ULL + threadIdx.x + 1;
    while (*flag == 0)
        for (int step = 0; step < 1000000; step++) { state ^= state << 13; state ^= state >> 7; state ^= state << 17; }
    *flag = state;
}
"""


def load(prepare: Callable[[], Step]) -> Callable[[], Step]:
    LOADS[prepare.__name__.replace("_", "-")] = prepare
    return prepare


def endless_kernel(name: str, blocks: int, threads: int) -> Step:
    kernel = torch.cuda._compile_kernel(KERNELS, name)
    flag = torch.zeros(1, dtype=torch.int32, device="cuda")
    return lambda: kernel(grid=(blocks, 1, 1), block=(threads, 1, 1), args=[flag])


def product(size: int) -> Step:
    matrix = torch.randn(size, size, device="cuda", dtype=torch.bfloat16)
    return lambda: matrix @ matrix


def now_and_then(step: Step, seconds_of_work: float, seconds_of_sleep: float) -> Step:
    def burst() -> None:
        end = time.monotonic() + seconds_of_work
        step()
        while time.monotonic() < end:
            step()
            torch.cuda.synchronize()
        time.sleep(seconds_of_sleep)

    step()
    return burst


@load
def idle() -> Step:
    return lambda: time.sleep(1000)


@load
def heavy() -> Step:
    return product(8192)


@load
def small_model() -> Step:
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)

    def step() -> None:
        optimizer.zero_grad()
        model(torch.randn(16, 32, device="cuda")).square().mean().backward()
        optimizer.step()

    step()
    return step


@load
def long_bursts() -> Step:
    return now_and_then(product(8192), 0.3, 5)


@load
def short_bursts() -> Step:
    return now_and_then(product(2048), 0.005, 5)


@load
def rare_small_kernels() -> Step:
    return now_and_then(product(256), 0, 5)


@load
def graph_of_small_kernels() -> Step:
    counts = torch.zeros(32, dtype=torch.int32, device="cuda").add_(1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(5000):
            counts.add_(1)
    return graph.replay


@load
def copies() -> Step:
    host, device = torch.zeros(1 << 18).pin_memory(), torch.zeros(1 << 18, device="cuda")
    return lambda: device.copy_(host, non_blocking=True)


@load
def one_thread_integrates() -> Step:
    return endless_kernel("integrate", 1, 1)


@load
def one_thread_searches() -> Step:
    return endless_kernel("search", 1, 1)


@load
def all_blocks_search() -> Step:
    return endless_kernel("search", 2048, 256)


@load
def waiting_kernel() -> Step:
    return endless_kernel("wait", 2048, 256)


def all_reduce(count: int, ranks: range) -> Step:
    numbers = torch.zeros(count, device="cuda")
    return (lambda: dist.all_reduce(numbers)) if dist.get_rank() in ranks else idle()


@load
def working_collective() -> Step:
    return all_reduce(1024, range(2))


@load
def hung_large_collective() -> Step:
    return all_reduce(1 << 20, range(1))


@load
def hung_small_collective() -> Step:
    return all_reduce(1024, range(1))


def main(name: str) -> None:
    # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    os.environ.update(NCCL_HOSTID=f"host{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
    for count in (1024, 1 << 20):
        dist.all_reduce(torch.zeros(count, device="cuda"))
    step = LOADS[name]()
    torch.cuda.synchronize()
    if dist.get_rank() == 0:
        print("ready", flush=True)
    while True:
        step()
        torch.cuda.synchronize()


if __name__ == "__main__":
    main(sys.argv[1])
