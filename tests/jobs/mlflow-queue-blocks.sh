#!/bin/bash
# The script blocks, while a thread of MLflow logs the machine's statistics to files.
#
# label: hung
# kind: repeating
# cause: thread
# load: busy
# pypi: mlflow-skinny psutil
# timeout: 10
# hangs-after: 40
# culprit: mlflow_run.py

export MODE=hung
export MLFLOW_ALLOW_FILE_STORE=true MLFLOW_TRACKING_URI=$PWD/mlruns
exec python programs/mlflow_run.py
