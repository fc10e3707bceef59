#!/bin/bash
# PyTorch trains with a line for each step, and then evaluates without a word.
#
# label: healthy
# kind: computing
# load: busy
# needs: python3-torch
# timeout: 6

OMP_NUM_THREADS=1 exec python3 - <<'PY'
import time, torch
model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(10):
    optimizer.zero_grad()
    model(torch.randn(64, 256)).square().mean().backward()
    optimizer.step()
    print("step", step, flush=True)
model.eval()
batch, total, end = torch.randn(512, 256), 0.0, time.monotonic() + 18
with torch.no_grad():
    while time.monotonic() < end:
        total += model(batch).square().mean().item()
print("loss", total)
PY
