#!/bin/bash
# An actor computes in silence.
#
# label: healthy
# kind: computing
# load: busy
# pypi: ray[default]
# timeout: 15
# quick: yes

export MODE=healthy
export RAY_TMPDIR=$PWD
exec python programs/ray_actors.py
