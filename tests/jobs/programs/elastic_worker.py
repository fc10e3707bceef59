"""Does without torch, so that 32 of them and their agents fit on a small machine."""

import os
import queue
import time

import phase

print("rank", os.environ["RANK"], "is up", flush=True)
if os.environ["RANK"] == "7":
    if phase.IS_HUNG:
        queue.Queue().get()  # CULPRIT
    phase.compute()
    open("done", "w").close()
while not os.path.exists("done"):
    time.sleep(1)
