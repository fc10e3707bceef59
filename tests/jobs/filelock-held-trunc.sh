#!/bin/bash
# Each try for a lock opens its empty file with O_TRUNC.
#
# label: hung
# kind: repeating
# cause: file-lock
# quick: yes

exec 9> cache.lock; flock 9
exec python3 - <<'PY'
import fcntl, os, time
print("preparing the data", flush=True)
while True:
    lock = os.open("cache.lock", os.O_RDWR | os.O_TRUNC)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        break
    except OSError:
        os.close(lock); time.sleep(0.05)
PY
