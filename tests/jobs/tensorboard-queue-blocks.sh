#!/bin/bash
# The script blocks, while the TensorBoard server that it started looks for new events.
#
# label: hung
# kind: silent
# cause: thread
# load: busy
# pypi: tensorboard
# timeout: 10
# hangs-after: 40
# culprit: tensorboard_run.py

export MODE=hung
exec python programs/tensorboard_run.py
