#!/bin/bash
# The server stops sending, and curl's meter shows a falling average.
#
# label: hung
# kind: needs-progress
# cause: server
# progress: ^fetching
# needs: curl
# prepare: python3 programs/server.py stall

for part in 1 2 3; do
    echo "fetching part $part"
    curl -q --noproxy '*' -O "http://127.0.0.1:$PORT/part$part"
done
