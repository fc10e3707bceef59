#!/bin/bash
# The bar's timer redraws the same share while one long task runs.
#
# label: healthy
# kind: computing
# load: busy
# needs: python3-dask

exec python3 - <<'PY'
import time, dask
from dask.diagnostics import ProgressBar
def regrid():
    end = time.monotonic() + 14
    while time.monotonic() < end:
        sorted(str(cell) for cell in range(20_000))
with ProgressBar():
    dask.delayed(regrid)().compute(scheduler="threads")
PY
