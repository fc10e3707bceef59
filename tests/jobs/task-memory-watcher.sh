#!/bin/bash
# A wrapper samples its stuck task with grep and awk.
#
# label: hung
# kind: repeating
# cause: sleep

sh -c 'echo started; exec sleep 100000' &
task=$!
while [ -e /proc/$task ]; do
    rss=$(grep VmRSS < /proc/$task/status | awk '{print $2}')
    sleep 1
done
echo "last size: $rss kB"
