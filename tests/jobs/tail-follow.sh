#!/bin/bash
# The program has ended, and tail polls its log.
#
# label: hung
# kind: silent
# cause: polled-path
# quick: yes

: > solver.log
(echo one; sleep 0.5; echo two) >> solver.log &
tail ---disable-inotify -s 0.3 -F solver.log
