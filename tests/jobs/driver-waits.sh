#!/bin/bash
# The work runs in other jobs. sacct is a mock.
#
# label: healthy
# kind: delegating
# quick: yes

mkdir -p bin; cp /bin/echo bin/sacct; PATH=$PWD/bin:$PATH
exec python3 - <<'PY'
import subprocess, time
print("submitted 14 jobs", flush=True)
for job in range(14):
    subprocess.check_output(["sacct", "--jobs=11,12"])
    time.sleep(1)
print("done")
PY
