#!/bin/bash
# A side thread logs changing numbers while the main loop is stuck.
#
# label: hung
# kind: needs-progress
# cause: thread
# progress: step
# quick: yes

exec python3 - <<'PY'
import time
import random, threading
def report():
    while True:
        print(f"gpu_mem={random.uniform(70, 72):.2f}GB", flush=True); time.sleep(1)
threading.Thread(target=report, daemon=True).start()
print("step=1", flush=True)
threading.Event().wait()
PY
