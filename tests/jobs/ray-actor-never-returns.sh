#!/bin/bash
# An actor never returns, while Ray's services write their logs.
#
# label: hung
# kind: silent
# cause: thread
# load: busy
# pypi: ray[default]
# timeout: 15
# hangs-after: 40
# culprit: ray_actors.py
# quick: yes

export MODE=hung
export RAY_TMPDIR=$PWD
exec python programs/ray_actors.py
