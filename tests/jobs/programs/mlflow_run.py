import queue

import mlflow
import phase

mlflow.set_system_metrics_sampling_interval(2)
with mlflow.start_run(log_system_metrics=True):
    for step in range(10):
        mlflow.log_metric("loss", 1 / (step + 1), step=step)
    if phase.IS_HUNG:
        queue.Queue().get()  # CULPRIT
    phase.compute()
