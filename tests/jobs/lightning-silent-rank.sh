#!/bin/bash
# Under Lightning's own launcher, rank 1 computes in silence while rank 0 waits.
#
# label: healthy
# kind: computing
# load: busy
# pypi: lightning tensorboard
# timeout: 10
# quick: yes

export MODE=healthy
exec python programs/lightning_ddp.py
