import threading

import phase
import torch
import tqdm
import wandb
from torch.utils.tensorboard import SummaryWriter

cache_lock = threading.Lock()


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 1280

    def __getitem__(self, index):
        if phase.IS_HUNG and index == 1000:
            cache_lock.acquire()  # CULPRIT
        return torch.randn(64), torch.randn(1)


# The loader's workers are forked while it is held.
cache_lock.acquire()
run, board = wandb.init(project="demo"), SummaryWriter("board")
model = torch.nn.Linear(64, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(Samples(), batch_size=32, num_workers=2, multiprocessing_context="fork")
for step, (inputs, wanted) in enumerate(tqdm.tqdm(loader)):
    loss = (model(inputs) - wanted).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    run.log({"loss": loss.item()})
    board.add_scalar("loss", loss.item(), step)
phase.compute()
run.finish()
