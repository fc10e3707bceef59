#!/bin/bash
# Training has deadlocked, while a thread still replaces a heartbeat file through a temporary one.
#
# label: hung
# kind: repeating
# cause: thread

exec python3 - <<'PY'
import datetime, json, os, queue, tempfile, threading, time

def heartbeat():
    while True:
        with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
            json.dump({"state": "running", "at": datetime.datetime.now().isoformat()}, file)
        os.replace(file.name, "heartbeat.json")
        time.sleep(0.5)

threading.Thread(target=heartbeat, daemon=True).start()
print("epoch 0")
queue.Queue().get()
PY
