#!/bin/bash
# The bar draws nothing without a terminal.
#
# label: healthy
# kind: computing
# load: busy
# needs: python3-rich

exec python3 - <<'PY'
import time
from rich.progress import track
def work(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(20_000))
for _ in track(range(28)):
    work(0.5)
PY
