#!/bin/bash
# A workflow's head has submitted its tasks to a service, and asks over a new connection each time whether they are done.
#
# label: healthy
# kind: waiting
# prepare: bash job.sh server & sleep 1

[ "$1" = server ] && exec python3 - <<'PY'
import http.server, os, time
done = time.monotonic() + 14
class Api(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"Succeeded" if time.monotonic() > done else b"Running")
    def log_message(self, *unused): pass
http.server.HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Api).serve_forever()
PY
exec python3 - <<'PY'
import os, time, urllib.request
print("submitted 12 tasks", flush=True)
while urllib.request.urlopen(f"http://127.0.0.1:{os.environ['PORT']}/tasks").read() != b"Succeeded":
    time.sleep(1)
PY
