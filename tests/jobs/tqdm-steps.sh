#!/bin/bash
# A bar moves on while each step waits for an instrument.
#
# label: healthy
# kind: progressing
# needs: python3-tqdm

exec python3 - <<'PY'
import time
from tqdm import trange
for _ in trange(14):
    time.sleep(1)
PY
