#!/bin/bash
# A loop redraws its bar while it waits for a result that never comes.
#
# label: hung
# kind: repeating
# cause: thread
# needs: python3-tqdm

exec python3 - <<'PY'
import concurrent.futures, threading
from tqdm import tqdm
lock = threading.Lock()
with concurrent.futures.ThreadPoolExecutor(2) as pool, tqdm(total=4) as bar:
    pending = {pool.submit(lock.acquire) for _ in range(4)}
    while pending:
        done, pending = concurrent.futures.wait(pending, timeout=0.5)
        bar.update(len(done))
        bar.refresh()
PY
