#!/bin/bash
# A JVM counts k-mers in compiled code, with garbage collection and no output.
#
# label: healthy
# kind: computing
# load: busy
# needs: default-jdk-headless
# prepare: javac -d . programs/Kmers.java

exec java -Xmx256m Kmers
