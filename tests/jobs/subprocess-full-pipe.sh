#!/bin/bash
# The parent waits for a child that has filled its pipe.
#
# label: hung
# kind: silent
# cause: full-pipe deadlock

exec python3 - <<'PY'
import subprocess
child = subprocess.Popen(["seq", "1000000"], stdout=subprocess.PIPE)
child.wait()
print(len(child.stdout.read()))
PY
