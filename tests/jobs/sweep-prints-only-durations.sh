#!/bin/bash
# A benchmark sleeps in its device calls, and prints nothing but the time that each run took.
#
# label: healthy
# kind: progressing

exec python3 - <<'PY'
import random, time

for _ in range(20):
    start = time.time()
    time.sleep(random.uniform(0.6, 0.8))
    print(f"run finished in {time.time() - start:.3f} s")
PY
