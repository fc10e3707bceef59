#!/bin/bash
# The same deadlock as mpi-deadlock, with ranks that yield when idle.
#
# label: hung
# kind: silent
# cause: collective deadlock
# load: busy
# needs: libopenmpi-dev openmpi-bin
# prepare: mpicc -O2 programs/mpi_hangs.c -o mpi_hangs

exec mpirun --mca mpi_yield_when_idle 1 -n 2 ./mpi_hangs send-first
