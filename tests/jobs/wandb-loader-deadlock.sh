#!/bin/bash
# A loader's worker waits for a lock that it inherited in fork, while wandb logs the machine's statistics.
#
# label: hung
# kind: silent
# cause: inherited-lock
# load: busy
# pypi: wandb tensorboard tqdm
# timeout: 18
# hangs-after: 40
# culprit: wandb_run.py
# quick: yes

export MODE=hung
exec python programs/wandb_run.py
