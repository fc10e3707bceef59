#!/bin/bash
# GNU parallel runs a sweep, and prints each task's output when it ends.
#
# label: healthy
# kind: progressing
# needs: parallel

seq 14 | parallel --jobs 2 'sleep 2; echo case {} solved'
