#!/bin/bash
# A wrapper collects the output through a pipe.
#
# label: healthy
# kind: progressing
# quick: yes

exec python3 - <<'PY'
import subprocess, sys
program = "import time\nfor i in range(28):\n    print('epoch', i, flush=True); time.sleep(0.5)"
print(subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout[-9:])
PY
