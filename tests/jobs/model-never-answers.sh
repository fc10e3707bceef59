#!/bin/bash
# The twin of model-answers-slowly: the server has taken the question, and sleeps.
#
# label: hung
# kind: silent
# cause: server
# needs: curl
# prepare: python3 programs/server.py mute

exec curl -q --noproxy '*' -sS -d '{"prompt": "summarize"}' "http://127.0.0.1:$PORT/generate"
