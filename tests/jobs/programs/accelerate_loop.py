import queue

import phase
import torch
from accelerate import Accelerator

accelerator = Accelerator(cpu=True)
model = torch.nn.Linear(64, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
for step in range(8):
    if (accelerator.process_index, step) == (1, 5):
        if phase.IS_HUNG:
            queue.Queue().get()  # CULPRIT
        phase.compute()
    accelerator.backward(model(torch.randn(32, 64)).square().mean())
    optimizer.step()
    accelerator.print("step", step, flush=True)
accelerator.end_training()
