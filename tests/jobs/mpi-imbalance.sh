#!/bin/bash
# One rank has nearly all the work, and the other spins in its wait.
#
# label: healthy
# kind: computing
# load: parallel
# needs: libopenmpi-dev openmpi-bin
# prepare: mpicc -O2 programs/heat.c -o heat

exec mpirun -n 2 ./heat 4000000 100
