#!/bin/bash
# Says that it is waiting, for a worker that has failed.
#
# label: hung
# kind: repeating
# cause: polled-path
# quick: yes

{ sha512sum missing && touch finished; } &
until [ -e finished ]; do echo "$(date) waiting for the worker"; sleep 1; done
