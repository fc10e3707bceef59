#!/bin/bash
# A rank lists a folder until all ranks have checked in, and logs the time waited. One rank has died.
#
# label: hung
# kind: repeating
# cause: polled-path

mkdir -p barrier
touch barrier/rank0 barrier/rank1 barrier/rank2
exec python3 - <<'PY'
import datetime, logging, os, time

logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
start = time.time()
while (count := len(os.listdir("barrier"))) < 4:
    waited = datetime.timedelta(seconds=time.time() - start)
    logging.info("Waiting in barrier (world_size=4, worker_count=%d, waited=%s)", count, waited)
    time.sleep(0.5)
PY
