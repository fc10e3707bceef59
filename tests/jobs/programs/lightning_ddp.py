import queue

import lightning
import phase
import torch
from lightning.pytorch.loggers import TensorBoardLogger


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 1)

    def training_step(self, batch, _index):
        if (self.global_rank, self.global_step) == (1, 20):
            if phase.IS_HUNG:
                queue.Queue().get()  # CULPRIT
            phase.compute()
        loss = (self.layer(batch[0]) - batch[1]).square().mean()
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


samples = torch.utils.data.TensorDataset(torch.randn(1600, 64), torch.randn(1600, 1))
trainer = lightning.Trainer(
    max_epochs=2, accelerator="cpu", devices=2, strategy="ddp", logger=TensorBoardLogger("board"), log_every_n_steps=5
)
trainer.fit(Regression(), torch.utils.data.DataLoader(samples, batch_size=32))
