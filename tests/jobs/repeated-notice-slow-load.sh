#!/bin/bash
# The front end logs one line with the time, until its worker has loaded.
#
# label: healthy
# kind: computing
# load: busy

exec python3 - <<'PY'
import logging, queue, sys, threading, time
logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(asctime)s %(message)s")
answers = queue.Queue()
def prepare():
    end = time.monotonic() + 14
    while time.monotonic() < end:
        sum(range(20_000))
    answers.put("ready")
threading.Thread(target=prepare).start()
while True:
    try:
        print(answers.get(timeout=1)); break
    except queue.Empty:
        logging.info("the workers have not answered yet")
PY
