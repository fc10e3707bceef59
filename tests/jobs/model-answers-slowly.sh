#!/bin/bash
# A client waits in silence, while a model server of another job on the node computes its answer.
#
# label: healthy
# kind: waiting
# load: busy
# needs: curl
# prepare: python3 programs/server.py think

exec curl -q --noproxy '*' -sS -d '{"prompt": "summarize"}' "http://127.0.0.1:$PORT/generate"
