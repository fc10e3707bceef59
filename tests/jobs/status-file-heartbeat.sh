#!/bin/bash
# The task is stuck, and a loop goes on touching its heartbeat file.
#
# label: hung
# kind: repeating
# cause: named-pipe

while sleep 1; do touch heartbeat; done &
mkfifo tasks
read -r task < tasks
echo "$task"
