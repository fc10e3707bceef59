#!/bin/bash
# A thread returns with the spin lock held.
#
# label: hung
# kind: silent
# cause: running
# load: busy
# needs: gcc libc6-dev
# prepare: gcc -O2 -pthread programs/histogram.c -o histogram
# quick: yes

exec ./histogram keep-lock
