#!/bin/bash
# A callback of the Hugging Face Trainer computes in silence.
#
# label: healthy
# kind: computing
# load: busy
# pypi: transformers accelerate tensorboard
# timeout: 10

export MODE=healthy
exec python programs/trainer_run.py
