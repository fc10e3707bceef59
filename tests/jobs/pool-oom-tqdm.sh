#!/bin/bash
# A pool's worker dies, as from the OOM killer.
#
# label: hung
# kind: silent
# cause: died
# needs: python3-tqdm

exec python3 - <<'PY'
import multiprocessing, os, time
from tqdm import tqdm
tqdm.monitor_interval = 1
def work(i):
    time.sleep(0.01)
    if i == 60:
        os.kill(os.getpid(), 9)
with multiprocessing.get_context("fork").Pool(2) as pool:
    for _ in tqdm(pool.imap(work, range(100)), total=100, maxinterval=1):
        pass
PY
