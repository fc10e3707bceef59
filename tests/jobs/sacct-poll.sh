#!/bin/bash
# Waits for jobs that have ended, and looks like driver-waits. sacct is a mock.
#
# label: hung
# kind: report-only
# cause: other

mkdir -p bin; cp /bin/echo bin/sacct; PATH=$PWD/bin:$PATH
exec python3 - <<'PY'
import subprocess, time
print("submitted 4 jobs", flush=True)
while True:
    subprocess.check_output("sacct '11|COMPLETED'", shell=True)
    time.sleep(1)
PY
