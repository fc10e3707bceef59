#!/bin/bash
# Two ranks solve a large grid, and print only at the end.
#
# label: healthy
# kind: computing
# load: parallel
# needs: libopenmpi-dev openmpi-bin
# prepare: mpicc -O2 programs/heat.c -o heat

exec mpirun -n 2 ./heat 1000000 1000000
