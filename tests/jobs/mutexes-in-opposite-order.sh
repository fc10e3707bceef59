#!/bin/bash
# Two threads take two mutexes in opposite orders.
#
# label: hung
# kind: silent
# cause: mutex deadlock
# needs: gcc libc6-dev
# prepare: gcc -g -O2 -pthread programs/mutexes.c -o mutexes

exec ./mutexes opposite
