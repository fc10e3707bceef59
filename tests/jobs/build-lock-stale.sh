#!/bin/bash
# A killed build left its marker, and the next one waits for it to go.
#
# label: hung
# kind: silent
# cause: polled-path
# quick: yes

: > lock
exec python3 - <<'PY'
import os, time
print("building the extension", flush=True)
try:
    os.open("lock", os.O_CREAT | os.O_EXCL)
except FileExistsError:
    while os.path.exists("lock"):
        time.sleep(0.1)
PY
