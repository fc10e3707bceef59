#!/bin/bash
# Searches a dead server's log for a line, and prints a dot each time.
#
# label: hung
# kind: needs-progress
# cause: polled-path
# progress: ^starting

echo 'starting the server'
echo 'cannot bind: address in use' > server.log
printf 'waiting for the server'
until grep -q ready server.log; do printf .; sleep 1; done
