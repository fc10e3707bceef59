#!/bin/bash
# Lists a huge bucket from a mock server.
#
# label: healthy
# kind: transferring
# quick: yes

exec python3 - <<'PY'
import socket, threading, time
server = socket.create_server(("127.0.0.1", 0))
def serve():
    peer, _ = server.accept()
    while peer.recv(100):
        time.sleep(0.5); peer.sendall(b"k" * 50_000)
threading.Thread(target=serve, daemon=True).start()
link = socket.create_connection(server.getsockname())
print("comparing", flush=True)
for page in range(28):
    link.sendall(b"next"); link.recv(50_000, socket.MSG_WAITALL)
print("done")
PY
