#!/bin/bash
# One line, then a long silent link step.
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
print("linking", flush=True)
work(14)
open("a.out", "w").write("x")
PY
