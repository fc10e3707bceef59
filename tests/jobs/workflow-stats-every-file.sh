#!/bin/bash
# A workflow engine checks thousands of different paths with stat before its first task. A short sleep stands for each round trip to Lustre's metadata server.
#
# label: healthy
# kind: progressing

exec python3 - <<'PY'
import os, time
os.mkdir("data")
for number in range(0, 6000, 4):
    open(f"data/sample{number}.out", "w").close()
print("checking which targets exist", flush=True)
end, number, missing = time.monotonic() + 13, 0, 0
while time.monotonic() < end:
    missing += not os.path.exists(f"data/sample{number}.out")
    number += 1
    time.sleep(0.002)
print(f"{missing} of {number} tasks have to run")
PY
