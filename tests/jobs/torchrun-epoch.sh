#!/bin/bash
# Two ranks train over gloo, and print only when the epoch ends.
#
# label: healthy
# kind: computing
# load: busy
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
end, is_over = time.monotonic() + 14, torch.zeros(1)
while not is_over:
    loss = step()
    is_over[0] = time.monotonic() > end
    dist.broadcast(is_over, 0)
print("loss", loss)
PY
# On Python 3.11, torchrun 1.13 fails with the default of 0 for --redirects and --tee.
exec torchrun --redirects=1 --tee=1 --nproc_per_node=2 --master_addr=127.0.0.1 --master_port="$PORT" train.py
