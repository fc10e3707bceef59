#!/bin/bash
# A rule of make takes a lock with mkdir. An earlier run that was killed left the lock behind.
#
# label: hung
# kind: repeating
# cause: polled-path
# needs: make

mkdir -p index.lock
printf 'index:\n\t@until mkdir index.lock; do sleep 0.3; done; touch index; rmdir index.lock\n' >Makefile
exec make
