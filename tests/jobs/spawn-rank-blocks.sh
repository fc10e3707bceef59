#!/bin/bash
# Of three ranks that mp.spawn has started, one blocks before a reduction.
#
# label: hung
# kind: silent
# cause: collective thread
# load: busy
# pypi: psutil
# timeout: 10
# hangs-after: 40
# culprit: spawn_ddp.py

export MODE=hung
exec python programs/spawn_ddp.py
