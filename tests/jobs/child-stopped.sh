#!/bin/bash
# A step was stopped by a signal, and nobody continues it.
#
# label: hung
# kind: silent
# cause: stopped

exec python3 - <<'PY'
import subprocess
print("aligning", flush=True)
subprocess.run(["sh", "-c", "kill -STOP $$; echo aligned"])
PY
