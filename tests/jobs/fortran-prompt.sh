#!/bin/bash
# Asks for a missing value on an input that stays open.
#
# label: hung
# kind: silent
# cause: empty-pipe
# needs: gfortran
# prepare: gfortran programs/prompt.f90 -o prompt

./prompt < <(sleep infinity)
