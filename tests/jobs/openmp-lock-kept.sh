#!/bin/bash
# One thread skips an unlock, and the team spins in the runtime.
#
# label: hung
# kind: silent
# cause: mutex
# load: busy
# needs: gcc libc6-dev
# prepare: gcc -O2 -fopenmp programs/particles.c -o particles -lm

OMP_NUM_THREADS=2 OMP_WAIT_POLICY=active exec ./particles keep-lock
