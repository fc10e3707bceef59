#!/bin/bash
# The server accepts the connection and never answers.
#
# label: hung
# kind: silent
# cause: server
# needs: rsync
# prepare: python3 programs/server.py mute

exec rsync -av "rsync://127.0.0.1:$PORT/data/" copy/
