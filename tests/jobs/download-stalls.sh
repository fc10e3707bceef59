#!/bin/bash
# The server stops sending, and wget waits.
#
# label: hung
# kind: silent
# cause: server
# needs: wget
# prepare: python3 programs/server.py stall

exec wget --no-config --no-proxy "http://127.0.0.1:$PORT/genome"
