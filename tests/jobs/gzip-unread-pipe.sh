#!/bin/bash
# gzip has filled a named pipe whose reader failed to start.
#
# label: hung
# kind: silent
# cause: full-pipe deadlock

seq 500000 | gzip -1 > reads.gz
mkfifo reads
exec 3<> reads
gzip -dc reads.gz > reads &
./aligner reads
wait
