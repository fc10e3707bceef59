#!/bin/bash
# A monitor thread appends the same dump to a log.
#
# label: hung
# kind: repeating
# cause: thread
# quick: yes

exec python3 - <<'PY'
import logging, threading, time
logging.basicConfig(filename="workflow.log", level=logging.DEBUG, format="%(asctime)s %(message)s")
def monitor():
    while True:
        logging.debug("nothing to schedule; open stages: align, sort")
        time.sleep(1)
threading.Thread(target=monitor, daemon=True).start()
threading.Event().wait()
PY
