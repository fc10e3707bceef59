#!/bin/bash
# Two ranks of LAMMPS integrate a melt, with no output until the run ends.
#
# label: healthy
# kind: computing
# load: parallel
# needs: lammps openmpi-bin

OMP_NUM_THREADS=1 exec mpirun -n 2 lmp -in programs/melt.lmp -var seconds 14
