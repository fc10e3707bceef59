#!/bin/bash
# A long silent evaluation, while a thread of MLflow logs the machine's statistics.
#
# label: healthy
# kind: computing
# load: busy
# pypi: mlflow-skinny psutil
# timeout: 10

export MODE=healthy
export MLFLOW_ALLOW_FILE_STORE=true MLFLOW_TRACKING_URI=$PWD/mlruns
exec python programs/mlflow_run.py
