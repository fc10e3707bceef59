#!/bin/bash
# main has thrown, and a pool with a timer keeps the JVM alive.
#
# label: hung
# kind: silent
# cause: main-ended
# needs: default-jdk-headless
# prepare: javac -d . programs/Hangs.java

exec java Hangs pool
