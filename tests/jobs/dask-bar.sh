#!/bin/bash
# A task deadlocks while the bar's timer redraws.
#
# label: hung
# kind: repeating
# cause: thread
# needs: python3-dask
# hangs-after: 5

exec python3 - <<'PY'
import threading, dask
from dask.diagnostics import ProgressBar
lock = threading.Lock()
def store(i):
    lock.acquire()
with ProgressBar():
    dask.compute(*[dask.delayed(store)(i) for i in range(8)], scheduler="threads", num_workers=2)
PY
