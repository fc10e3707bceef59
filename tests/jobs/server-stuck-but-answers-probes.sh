#!/bin/bash
# An inference server's engine loop is stuck, and its client waits. It still prints its status, and logs every health probe with the caller's port.
#
# label: hung
# kind: repeating
# cause: thread

exec python3 - <<'PY'
import http.client, http.server, threading, time
served = 0
class Front(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        global served
        if self.path == "/generate":
            served += 1
            time.sleep(0.25)
            if served > 5:
                threading.Event().wait()
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()
    def log_message(self, *unused):
        print('INFO: %s:%d - "%s" 200' % (*self.client_address, self.requestline), flush=True)
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Front)
def get(path):
    link = http.client.HTTPConnection(*server.server_address)
    link.request("GET", path)
    link.getresponse().read()
    link.close()
def status():
    print("INFO", time.strftime("%m-%d %H:%M:%S"), f"output {0 if served > 5 else 131.5:.1f} tokens/s,",
          "1 running, 0 waiting, cache 99.0%", flush=True)
def every(seconds, action):
    while True:
        time.sleep(seconds)
        action()
threading.Thread(target=server.serve_forever, daemon=True).start()
threading.Thread(target=every, args=(0.4, status), daemon=True).start()
threading.Thread(target=every, args=(0.8, lambda: get("/health")), daemon=True).start()  # the router or the kubelet
for prompt in range(1, 100):
    get("/generate")
    print("answered prompt", prompt, flush=True)
PY
