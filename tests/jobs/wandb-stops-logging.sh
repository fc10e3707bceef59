#!/bin/bash
# A script that only logs to wandb waits for an event that nobody sets.
#
# label: hung
# kind: silent
# cause: thread
# pypi: wandb
# timeout: 10
# hangs-after: 25
# culprit: wandb_logger.py

export MODE=hung
exec python programs/wandb_logger.py
