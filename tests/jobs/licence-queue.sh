#!/bin/bash
# A simulator is queued for a licence, and exchanges heartbeats with the server until one is free.
#
# label: healthy
# kind: waiting
# quick: yes
# prepare: bash job.sh server & sleep 1

[ "$1" = server ] && exec python3 - <<'PY'
import os, socket, time
link, _ = socket.create_server(("127.0.0.1", int(os.environ["PORT"]))).accept()
free = time.monotonic() + 11
while link.recv(147, socket.MSG_WAITALL):
    link.sendall((b"G" if time.monotonic() > free else b"Q").ljust(147, b"\0"))
PY
exec python3 - <<'PY'
import os, socket, time
link = socket.create_connection(("127.0.0.1", int(os.environ["PORT"])))
print("all licences are in use; queued", flush=True)
while link.sendall(bytes(147)) or link.recv(147, socket.MSG_WAITALL)[:1] != b"G":
    time.sleep(0.8)
print("simulation passed")
PY
