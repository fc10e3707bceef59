#!/bin/bash
# A sweep of short programs, each with other arguments.
#
# label: healthy
# kind: progressing
# quick: yes

total=0
for i in {1..14}; do total=$((total + $(awk "BEGIN { print $i * $i }"))); sleep 1; done
echo "$total"
