#!/bin/bash
# A script waits with curl for an inference server that crashed at its start.
#
# label: hung
# kind: repeating
# cause: no-connection
# needs: curl

echo "starting the server"
until curl -fsS "http://127.0.0.1:$PORT/health"; do
    echo "$(date) the server is not ready yet"
    sleep 0.5
done
