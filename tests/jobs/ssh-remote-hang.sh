#!/bin/bash
# The work on the other node hangs, which looks like ssh-remote-work from here.
#
# label: hung
# kind: report-only
# cause: other
# needs: gcc libc6-dev
# prepare: gcc programs/ssh.c -o ssh
# quick: yes

./ssh node2 'sleep infinity; echo solved'
