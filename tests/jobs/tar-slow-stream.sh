#!/bin/bash
# Packs a tree into a pipe whose reader is slow, as a tape is.
#
# label: healthy
# kind: progressing
# prepare: mkdir data; head -c 14M /dev/urandom | split -b 100K - data/part

tar -cf - data | python3 -c '
import sys, time
while sys.stdin.buffer.read(100 * 1024):
    time.sleep(0.1)'
