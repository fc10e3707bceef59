#!/bin/bash
# Of three ranks that mp.spawn has started, one computes in silence.
#
# label: healthy
# kind: computing
# load: busy
# pypi: psutil
# timeout: 10

export MODE=healthy
exec python programs/spawn_ddp.py
