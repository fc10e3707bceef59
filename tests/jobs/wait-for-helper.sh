#!/bin/bash
# The work is done, and wait also waits for a helper that never ends.
#
# label: hung
# kind: silent
# cause: listening

python3 -m http.server --bind 127.0.0.1 "$PORT" &
seq 1000 > result &
wait
