#!/bin/bash
# A mock ssh waits for work on another node, which sleep stands for.
#
# label: healthy
# kind: delegating
# needs: gcc libc6-dev
# prepare: gcc programs/ssh.c -o ssh
# quick: yes

./ssh node2 'sleep 14; echo solved'
