#!/bin/bash
# Both ranks send first, which stops working once the message is large.
#
# label: hung
# kind: silent
# cause: collective deadlock
# load: busy
# quick: yes
# needs: libopenmpi-dev openmpi-bin
# prepare: mpicc -O2 programs/mpi_hangs.c -o mpi_hangs

exec mpirun -n 2 ./mpi_hangs send-first
