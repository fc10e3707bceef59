#!/bin/bash
# The twin of licence-queue: two MPI ranks deadlock, while a helper keeps the licence alive.
#
# label: hung
# kind: silent
# cause: collective deadlock
# load: busy
# hangs-after: 5
# needs: python3-mpi4py openmpi-bin
# prepare: bash job.sh server & sleep 1

[ "$1" = server ] && exec python3 - <<'PY'
import os, socket
link, _ = socket.create_server(("127.0.0.1", int(os.environ["PORT"]))).accept()
while link.send(link.recv(64)): pass
PY
cat > solver.py <<'PY'
import os, socket, threading, time
from mpi4py import MPI
def keep_licence():
    link = socket.create_connection(("127.0.0.1", int(os.environ["PORT"])))
    while link.send(b"alive") and link.recv(64):
        time.sleep(0.8)
world = MPI.COMM_WORLD
if world.rank == 0:
    threading.Thread(target=keep_licence, daemon=True).start()
print("rank", world.rank, "started", flush=True)
world.recv(source=1 - world.rank)
PY
exec mpirun --oversubscribe --mca btl self,vader -n 2 python3 solver.py
