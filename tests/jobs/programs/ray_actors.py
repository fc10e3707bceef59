import threading

import phase
import ray

ray.init(num_cpus=2, num_gpus=0, object_store_memory=100_000_000, _node_ip_address="127.0.0.1")


@ray.remote
class Simulator:
    def step(self, step, number):
        if (step, number) == (5, 1):
            if phase.IS_HUNG:
                threading.Event().wait()  # CULPRIT
            phase.compute()
        return step


simulators = [Simulator.remote() for _ in range(2)]
for step in range(8):
    print("step", ray.get([it.step.remote(step, number) for number, it in enumerate(simulators)]), flush=True)
