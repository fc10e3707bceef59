#!/bin/bash
# Says that it is waiting, while a worker in the background computes.
#
# label: healthy
# kind: computing
# load: busy

{ timeout 14 sha512sum /dev/zero; touch finished; } &
until [ -e finished ]; do echo "$(date) waiting for the worker"; sleep 1; done
