#!/bin/bash
# Logs to a file of its own and never flushes.
#
# label: healthy
# kind: computing
# load: busy

exec python3 - <<'PY'
import time
def work(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(20_000))
with open("solver.log", "w") as log:
    for step in range(28):
        print("step", step, file=log); work(0.5)
PY
