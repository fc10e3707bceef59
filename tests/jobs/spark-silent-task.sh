#!/bin/bash
# A Python task computes in silence.
#
# label: healthy
# kind: computing
# load: busy
# pypi: pyspark
# needs: default-jdk-headless
# timeout: 15

export MODE=healthy
export SPARK_LOCAL_IP=127.0.0.1 SPARK_LOCAL_DIRS=$PWD
exec python programs/spark_tasks.py
