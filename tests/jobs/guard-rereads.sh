#!/bin/bash
# Silent epochs that read the same file.
#
# label: healthy
# kind: computing
# load: busy
# quick: yes

head -c 1000000 /dev/zero > data
exec python3 - <<'PY'
import time
def work(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        sum(range(20_000))
for epoch in range(28):
    open("data", "rb").read(); work(0.5)
PY
