#!/bin/bash
# A long silent evaluation beside a TensorBoard server.
#
# label: healthy
# kind: computing
# load: busy
# pypi: tensorboard
# timeout: 10

export MODE=healthy
exec python programs/tensorboard_run.py
