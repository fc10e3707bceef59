#!/bin/bash
# A spinner with the elapsed time turns, while the download behind it waits on a server that never answers.
#
# label: hung
# kind: repeating
# cause: socket

exec python3 - <<'PY'
import itertools, socket, sys, threading, time

def spin():
    start = time.time()
    for frame in itertools.cycle("⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"):
        sys.stderr.write(f"\r\033[2K\033[32m{frame}\033[0m Fetching weights 0.0/4.2 GB 0:00:{int(time.time() - start):02}")
        time.sleep(0.1)

server = socket.create_server(("127.0.0.1", 0))
threading.Thread(target=spin, daemon=True).start()
socket.create_connection(server.getsockname()).recv(1)
PY
