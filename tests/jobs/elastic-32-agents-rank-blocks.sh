#!/bin/bash
# One of 32 ranks blocks, while torchrun's 32 agents keep up their rendezvous.
#
# label: hung
# kind: silent
# cause: collective thread
# load: parallel
# pypi: psutil
# timeout: 10
# hangs-after: 120
# culprit: elastic_worker.py

export MODE=hung
for _ in $(seq 32); do
    torchrun --nnodes=32 --rdzv-backend=c10d --rdzv-endpoint="127.0.0.1:$PORT" --rdzv-conf=read_timeout=300 programs/elastic_worker.py &
done
wait
