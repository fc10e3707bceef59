#!/bin/bash
# Every worker waits for a task that needs a free worker. Heartbeats go on.
#
# label: hung
# kind: silent
# cause: thread
# hangs-after: 12
# load: parallel
# needs: python3-distributed python3-numpy

cat > analysis.py <<'PY'
import distributed
def outer(part):
    distributed.Event("inputs").wait()
    return part
def inputs(parts):
    distributed.Event("inputs").set()
if __name__ == "__main__":
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, distributed.Client(cluster) as client:
        print("the cluster is up")
        parts = client.map(outer, range(2))
        client.submit(inputs, parts).result()
PY
exec python3 analysis.py
