#!/bin/bash
# A callback of the Hugging Face Trainer blocks.
#
# label: hung
# kind: silent
# cause: thread
# load: busy
# pypi: transformers accelerate tensorboard
# timeout: 10
# hangs-after: 60
# culprit: trainer_run.py

export MODE=hung
exec python programs/trainer_run.py
