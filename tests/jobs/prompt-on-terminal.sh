#!/bin/bash
# A tool asks before it overwrites a file, on a terminal that nobody watches.
#
# label: hung
# kind: silent
# cause: terminal
# needs: bsdutils

echo new > result; echo old > kept
script -qc 'cp -i result kept' /dev/null < <(sleep infinity)
