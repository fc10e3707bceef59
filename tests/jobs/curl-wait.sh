#!/bin/bash
# Asks a server that never listens.
#
# label: hung
# kind: repeating
# cause: no-connection
# load: parallel
# needs: curl
# quick: yes

python3 -c '
import os, socket, time
bound = socket.socket()
bound.bind(("127.0.0.1", int(os.environ["PORT"])))
time.sleep(1e6)' &
until curl -q --noproxy '*' -sf "http://127.0.0.1:$PORT/ready" > /dev/null 2>&1; do sleep 1; done
