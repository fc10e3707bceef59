#!/bin/bash
# Overwrites one small file with the number of its step.
#
# label: healthy
# kind: progressing

for step in {1..14}; do echo "$step" > status; sleep 1; done
