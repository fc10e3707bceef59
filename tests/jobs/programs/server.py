"""Serves one download on loopback at $PORT, in the background. It is `slow`, will `stall` or `think`, or is `mute`."""

import os
import signal
import socket
import sys
import time

CHUNK = b"ACGT" * 2500
CHUNKS = 140

mode = sys.argv[1]
server = socket.create_server(("127.0.0.1", int(os.environ["PORT"])))
if os.fork():
    sys.exit()
peer, _ = server.accept()
if mode == "think":
    peer.recv(4096)
    end = time.monotonic() + 13
    while time.monotonic() < end:
        sum(range(100_000))
    peer.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n\r\n42")
elif mode != "mute":
    peer.recv(4096)
    peer.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n" % (len(CHUNK) * CHUNKS))
    for _ in range(CHUNKS if mode == "slow" else 10):
        peer.sendall(CHUNK)
        time.sleep(0.1)
signal.pause()
