#!/bin/bash
# Reads a whole answer into memory at 100 KB/s.
#
# label: healthy
# kind: transferring
# prepare: python3 programs/server.py slow
# quick: yes

exec python3 - <<'PY'
import http.client, os
link = http.client.HTTPConnection("127.0.0.1", int(os.environ["PORT"]))
link.request("GET", "/genome")
print(len(link.getresponse().read()))
PY
