#!/bin/bash
# The worker is stuck, and the front end logs one line with the time.
#
# label: hung
# kind: repeating
# cause: thread
# quick: yes

exec python3 - <<'PY'
import logging, queue, sys
logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="%(asctime)s %(message)s")
answers = queue.Queue()
while True:
    try:
        answers.get(timeout=1)
    except queue.Empty:
        logging.info("the workers have not answered yet")
PY
