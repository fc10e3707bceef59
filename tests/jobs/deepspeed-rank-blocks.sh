#!/bin/bash
# Under DeepSpeed's launcher, rank 1 blocks before its backward pass.
#
# label: hung
# kind: silent
# cause: collective thread
# load: busy
# pypi: deepspeed
# timeout: 10
# hangs-after: 60
# culprit: deepspeed_loop.py

export MODE=hung
export DS_ACCELERATOR=cpu
exec deepspeed --num_accelerators=2 --master_port="$PORT" programs/deepspeed_loop.py
