#!/bin/bash
# Workers fail and are replaced for ever, each with a new number.
#
# label: hung
# kind: needs-progress
# cause: died
# progress: ^batch

exec python3 - <<'PY'
import multiprocessing, time
def start():
    time.sleep(0.7)
    raise RuntimeError("no model")
print("batch 1", flush=True)
multiprocessing.get_context("fork").Pool(1, start).map(abs, range(4))
PY
