#!/bin/bash
# A Python task waits for an answer on a socket, while the progress bar is redrawn.
#
# label: hung
# kind: silent
# cause: socket deadlock
# load: busy
# pypi: pyspark
# needs: default-jdk-headless
# timeout: 15
# hangs-after: 40
# culprit: spark_tasks.py

export MODE=hung
export SPARK_LOCAL_IP=127.0.0.1 SPARK_LOCAL_DIRS=$PWD
exec python programs/spark_tasks.py
