#!/bin/bash
# Two threads fill a histogram under a spin lock.
#
# label: healthy
# kind: computing
# load: busy
# needs: gcc libc6-dev
# prepare: gcc -O2 -pthread programs/histogram.c -o histogram

exec ./histogram
