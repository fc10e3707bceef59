#!/bin/bash
# A script sleeps, and passes a measurement to wandb each second. It prints nothing.
#
# label: healthy
# kind: progressing
# pypi: wandb
# timeout: 10
# quick: yes

export MODE=healthy
exec python programs/wandb_logger.py
