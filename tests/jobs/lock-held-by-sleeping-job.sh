#!/bin/bash
# The twin of lock-held-by-working-job: the job that holds the lock has hung.
#
# label: hung
# kind: silent
# cause: file-lock
# prepare: flock cache.lock bash -c 'while sleep 1; do :; done' & sleep .5

echo "opening the cache"
flock cache.lock wc -l cache
