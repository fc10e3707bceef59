#!/bin/bash
# Two threads sum forces, mostly inside libm, and print only at the end.
#
# label: healthy
# kind: computing
# load: parallel
# needs: gcc libc6-dev
# prepare: gcc -O2 -fopenmp programs/particles.c -o particles -lm

OMP_NUM_THREADS=2 exec ./particles
