#!/bin/bash
# Rank 0 has one more batch, and reduces its gradients while rank 1 waits for a message.
#
# label: hung
# kind: silent
# cause: collective deadlock
# load: busy
# hangs-after: 15
# needs: python3-torch
# timeout: 6

cat > train.py <<'PY'
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
layers = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def step():
    optimizer.zero_grad()
    loss = model(torch.randn(512, 256)).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()
for batch in range(4 - dist.get_rank()):
    print("batch", batch, "loss", step())
if dist.get_rank() == 0:
    dist.send(torch.ones(1), 1)
else:
    dist.recv(torch.ones(1), 0)
PY
# On Python 3.11, torchrun 1.13 fails with the default of 0 for --redirects and --tee.
exec torchrun --redirects=1 --tee=1 --nproc_per_node=2 --master_addr=127.0.0.1 --master_port="$PORT" train.py
