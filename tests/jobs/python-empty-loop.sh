#!/bin/bash
# Python waits in a loop for a flag that nothing will set.
#
# label: hung
# kind: silent
# cause: running
# load: busy
# quick: yes

exec python3 -c 'while True: pass'
