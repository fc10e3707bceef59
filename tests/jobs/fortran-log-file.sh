#!/bin/bash
# Writes a log through a buffered Fortran unit.
#
# label: healthy
# kind: buffered
# needs: gfortran
# prepare: gfortran programs/log.f90 -o log

exec ./log
