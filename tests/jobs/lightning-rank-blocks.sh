#!/bin/bash
# Under Lightning's own launcher, rank 1 blocks in its training step.
#
# label: hung
# kind: silent
# cause: collective thread
# load: busy
# pypi: lightning tensorboard
# timeout: 10
# hangs-after: 60
# culprit: lightning_ddp.py
# quick: yes

export MODE=hung
exec python programs/lightning_ddp.py
