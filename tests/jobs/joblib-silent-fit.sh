#!/bin/bash
# A worker computes in silence.
#
# label: healthy
# kind: computing
# load: busy
# pypi: joblib
# timeout: 6

export MODE=healthy
exec python programs/joblib_grid.py
