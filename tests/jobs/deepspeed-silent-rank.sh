#!/bin/bash
# Under DeepSpeed's launcher, rank 1 computes in silence.
#
# label: healthy
# kind: computing
# load: busy
# pypi: deepspeed
# timeout: 10

export MODE=healthy
export DS_ACCELERATOR=cpu
exec deepspeed --num_accelerators=2 --master_port="$PORT" programs/deepspeed_loop.py
