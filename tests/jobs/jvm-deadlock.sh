#!/bin/bash
# Two threads take two monitors in opposite orders.
#
# label: hung
# kind: silent
# cause: mutex deadlock
# needs: default-jdk-headless
# prepare: javac -d . programs/Hangs.java

exec java Hangs deadlock
