#!/bin/bash
# Under Accelerate's launcher, rank 1 computes in silence.
#
# label: healthy
# kind: computing
# load: busy
# pypi: accelerate
# timeout: 10

export MODE=healthy
# The option for GPUs is the one that starts several processes without MPI.
exec accelerate launch --multi_gpu --num_processes=2 --main_process_port="$PORT" programs/accelerate_loop.py
