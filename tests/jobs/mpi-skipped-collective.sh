#!/bin/bash
# One rank leaves the loop early, and the other waits in a reduction.
#
# label: hung
# kind: silent
# cause: collective deadlock
# load: busy
# needs: libopenmpi-dev openmpi-bin
# prepare: mpicc -O2 programs/mpi_hangs.c -o mpi_hangs

exec mpirun -n 2 ./mpi_hangs leave-early
