#!/bin/bash
# A worker of a multiprocessing pool is killed for memory, and map waits for its result for ever.
#
# label: hung
# kind: silent
# cause: died

exec python3 - <<'PY'
import multiprocessing, os, signal

def featurize(shard):
    if shard == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    print("shard", shard, "done")

with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(featurize, range(8))
PY
