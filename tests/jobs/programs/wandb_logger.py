import threading
import time

import phase
import wandb

uploaded = threading.Event()
run = wandb.init(project="demo")
for step in range(int(phase.SILENCE)):
    run.log({"queue_length": step * 7 % 11})
    if phase.IS_HUNG and step == 8:
        uploaded.wait()  # CULPRIT
    time.sleep(1)
run.finish()
