#!/bin/bash
# A manager polls with MPI_Iprobe for a result that has another tag.
#
# label: hung
# kind: silent
# cause: collective deadlock
# load: busy
# needs: libopenmpi-dev openmpi-bin
# prepare: mpicc -O2 programs/mpi_hangs.c -o mpi_hangs

exec mpirun -n 2 ./mpi_hangs wrong-tag
