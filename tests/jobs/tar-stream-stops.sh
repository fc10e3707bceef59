#!/bin/bash
# Unpacks a stream whose sender stops halfway.
#
# label: hung
# kind: silent
# cause: empty-pipe
# prepare: head -c 2M /dev/urandom > data; tar -cf data.tar data; rm data

{ head -c 1M data.tar; sleep infinity; } | tar -xvf -
