#!/bin/bash
# wget saves a file at 100 KB/s.
#
# label: healthy
# kind: progressing
# needs: wget
# prepare: python3 programs/server.py slow

exec wget --no-config --no-proxy -q "http://127.0.0.1:$PORT/genome"
