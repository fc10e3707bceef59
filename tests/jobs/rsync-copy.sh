#!/bin/bash
# Copies a tree at a limited rate, without output.
#
# label: healthy
# kind: progressing
# needs: rsync
# prepare: mkdir data; head -c 14M /dev/urandom | split -b 2M - data/part
# quick: yes

exec rsync -a --bwlimit=1M data/ copy/
