import queue

import deepspeed
import phase
import torch

# It would compile this optional operator at every start, for minutes.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
model = torch.nn.Linear(64, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config={"train_batch_size": 64})
for step in range(8):
    if (engine.global_rank, step) == (1, 5):
        if phase.IS_HUNG:
            queue.Queue().get()  # CULPRIT
        phase.compute()
    engine.backward(engine(torch.randn(32, 64)).square().mean())
    engine.step()
    print("step", step, flush=True)
