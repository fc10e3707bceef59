#!/bin/bash
# A task computes in silence.
#
# label: healthy
# kind: computing
# load: busy
# pypi: dask[distributed]
# timeout: 10

export MODE=healthy
exec python programs/dask_tasks.py
