import os
import queue
import subprocess
import time

import phase
from torch.utils.tensorboard import SummaryWriter

board = SummaryWriter("board", flush_secs=2)
address = ["--host=127.0.0.1", f"--port={os.environ['PORT']}"]
server = subprocess.Popen(["tensorboard", "--logdir=board", "--reload_interval=2", *address])
for step in range(40):
    board.add_scalar("loss", 1 / (step + 1), step)
    time.sleep(0.1)
if phase.IS_HUNG:
    queue.Queue().get()  # CULPRIT
phase.compute()
server.terminate()
