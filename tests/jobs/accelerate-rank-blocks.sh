#!/bin/bash
# Under Accelerate's launcher, rank 1 blocks before its backward pass.
#
# label: hung
# kind: silent
# cause: collective thread
# load: busy
# pypi: accelerate
# timeout: 10
# hangs-after: 60
# culprit: accelerate_loop.py

export MODE=hung
# The option for GPUs is the one that starts several processes without MPI.
exec accelerate launch --multi_gpu --num_processes=2 --main_process_port="$PORT" programs/accelerate_loop.py
