#!/bin/bash
# One of 32 ranks computes in silence, under 32 agents of torchrun.
#
# label: healthy
# kind: computing
# load: parallel
# pypi: psutil
# timeout: 10

export MODE=healthy
for _ in $(seq 32); do
    torchrun --nnodes=32 --rdzv-backend=c10d --rdzv-endpoint="127.0.0.1:$PORT" --rdzv-conf=read_timeout=300 programs/elastic_worker.py &
done
wait
