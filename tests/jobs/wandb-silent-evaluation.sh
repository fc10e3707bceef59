#!/bin/bash
# Training with wandb, TensorBoard and tqdm, and then a long silent evaluation.
#
# label: healthy
# kind: computing
# load: busy
# pypi: wandb tensorboard tqdm
# timeout: 18
# quick: yes

export MODE=healthy
exec python programs/wandb_run.py
