#!/bin/bash
# A worker waits for a file lock that its parent holds.
#
# label: hung
# kind: silent
# cause: file-lock
# load: busy
# pypi: joblib
# timeout: 6
# hangs-after: 10
# culprit: joblib_grid.py

export MODE=hung
exec python programs/joblib_grid.py
