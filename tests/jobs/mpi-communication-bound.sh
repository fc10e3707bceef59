#!/bin/bash
# The grid is so small that the ranks mostly exchange its edges.
#
# label: healthy
# kind: computing
# load: parallel
# needs: libopenmpi-dev openmpi-bin
# prepare: mpicc -O2 programs/heat.c -o heat

exec mpirun -n 2 ./heat 500 500
