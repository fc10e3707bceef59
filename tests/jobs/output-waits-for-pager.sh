#!/bin/bash
# Its owner has left the pager open, and goes on reading later.
#
# label: healthy
# kind: waiting
# prepare: mkfifo screen; { sleep 14; cat > /dev/null; } < screen &

seq 200000 > screen
