#!/bin/bash
# A task waits for a distributed lock that the client holds.
#
# label: hung
# kind: silent
# cause: thread
# load: busy
# pypi: dask[distributed]
# timeout: 10
# hangs-after: 40
# culprit: dask_tasks.py

export MODE=hung
exec python programs/dask_tasks.py
